//! Adaptive input (Baevski and Auli 2019) and adaptive softmax (Grave et al. 2017).
//!
//! Words are ordered by frequency and cut into clusters. The head's softmax covers the first cluster
//! and one column for each tail; a tail's own softmax is computed only for the rows that need it.

use burn::module::{Module, Param};
use burn::tensor::{DType, IndexingUpdateOp, Tensor, TensorData};
use kiln_ops::{
    Classes, HostValues, Linear, Pass, Weight, embedding, linear_cross_entropy, select_rows,
};

use crate::Config;

/// With `div_val` 1 there is one table for all clusters; otherwise each has its own.
#[derive(Module, Debug)]
pub(crate) struct AdaptiveWords {
    pub(crate) tables: Vec<Table>,
    /// `[d, width]` for each cluster, where there is one that is not the table's.
    pub(crate) output_projections: Vec<Option<Param<Tensor<2>>>>,
    /// The head's column for each tail: `[tails, d_embed]` and `[tails]`.
    pub(crate) tail_columns: Option<(Param<Tensor<2>>, Param<Tensor<1>>)>,
}

#[derive(Module, Debug)]
pub(crate) struct Table {
    /// `[words, width]`.
    pub(crate) embeddings: Param<Tensor<2>>,
    /// `[d, width]`.
    pub(crate) projection: Option<Param<Tensor<2>>>,
    /// The softmax's weights, if they are not the embeddings.
    pub(crate) output: Option<Param<Tensor<2>>>,
    pub(crate) output_bias: Param<Tensor<1>>,
}

/// The rows whose word is in one cluster, and each word's index there.
#[derive(Clone, Default)]
struct Members {
    rows: Vec<u32>,
    words: Vec<u32>,
}

fn by_cluster(ids: &[u32], config: &Config) -> Vec<Members> {
    let mut clusters = vec![Members::default(); config.cutoffs.len() + 1];
    for (row, &id) in (0..).zip(ids) {
        let cluster = config.cutoffs.partition_point(|&cutoff| cutoff <= id as usize);
        clusters[cluster].rows.push(row);
        clusters[cluster].words.push(id - config.cluster(cluster).start as u32);
    }
    clusters
}

impl Table {
    fn embed(&self, words: &[u32], pass: &Pass) -> Tensor<2> {
        let x = embedding(&self.embeddings, words, pass);
        match &self.projection {
            Some(projection) => Linear::new(projection).apply(x, pass),
            None => x,
        }
    }
}

impl AdaptiveWords {
    /// `[ids, d]`.
    pub(crate) fn embed(&self, ids: &[u32], config: &Config, pass: &Pass) -> Tensor<2> {
        if let [table] = &self.tables[..] {
            return table.embed(ids, pass);
        }
        let clusters = by_cluster(ids, config);
        let used =
            self.tables.iter().zip(&clusters).filter(|(_, members)| !members.rows.is_empty());
        let grouped = Tensor::cat(
            used.map(|(table, members)| table.embed(&members.words, pass)).collect(),
            0,
        );
        let mut places = vec![0; ids.len()];
        for (place, &row) in (0..).zip(clusters.iter().flat_map(|members| &members.rows)) {
            places[row as usize] = place;
        }
        select_rows(grouped, &places, pass)
    }

    /// A word of tail `k` costs its loss in that tail plus that of the head's column `cutoffs[0] + k − 1`.
    /// This is the order of Hugging Face's code and of the authors' TensorFlow code.
    pub(crate) fn losses(
        &self,
        hidden: Tensor<2>,
        targets: &[u32],
        config: &Config,
        pass: &Pass,
    ) -> Tensor<1> {
        let clusters = by_cluster(targets, config);
        let tails =
            || clusters.iter().enumerate().skip(1).filter(|(_, members)| !members.rows.is_empty());
        let mut columns = targets.to_vec();
        for (tail, members) in tails() {
            members
                .rows
                .iter()
                .for_each(|&row| columns[row as usize] = (config.cutoffs[0] + tail - 1) as u32);
        }

        let (x, words) = self.output_layer(0, hidden.clone(), config, pass);
        let head: Vec<_> = [words].into_iter().chain(self.tail_classes()).collect();
        let mut losses = linear_cross_entropy(x, &head, &columns, pass);
        for (tail, members) in tails() {
            let (x, words) = self.output_layer(
                tail,
                select_rows(hidden.clone(), &members.rows, pass),
                config,
                pass,
            );
            let in_tail = linear_cross_entropy(x, &[words], &members.words, pass);
            let rows = TensorData::new(members.rows.clone(), [members.rows.len()]);
            let rows = Tensor::from_data(rows, (&hidden.device(), DType::I32));
            losses = losses.select_assign(0, rows, in_tail, IndexingUpdateOp::Add);
        }
        losses
    }

    /// Every word's log-probability after one `hidden` state, `[1, d]`.
    pub(crate) fn log_probabilities(
        &self,
        hidden: Tensor<2>,
        config: &Config,
        pass: &Pass,
    ) -> Vec<f32> {
        let logits = |x: Tensor<2>, Classes { weight, bias }: Classes| {
            HostValues::of(Linear::new(weight).bias(bias).apply(x, pass)).to_vec()
        };
        let normalised = |logits: Vec<f32>, total: f32| {
            let most = logits.iter().copied().fold(f32::MIN, f32::max);
            let sum =
                logits.iter().map(|logit| f64::from(logit - most).exp()).sum::<f64>().ln() as f32;
            logits.into_iter().map(move |logit| logit - most - sum + total)
        };
        let (x, words) = self.output_layer(0, hidden.clone(), config, pass);
        let mut head = logits(x.clone(), words);
        head.extend(self.tail_classes().into_iter().flat_map(|tails| logits(x.clone(), tails)));
        let mut all: Vec<_> = normalised(head, 0.0).collect();
        for (tail, total) in (1..).zip(all.split_off(config.cluster(0).len())) {
            let (x, words) = self.output_layer(tail, hidden.clone(), config, pass);
            all.extend(normalised(logits(x, words), total));
        }
        all
    }

    fn tail_classes(&self) -> Option<Classes<'_>> {
        self.tail_columns
            .as_ref()
            .map(|(weight, bias)| Classes { weight: weight.into(), bias: bias.into() })
    }

    /// `hidden` in a cluster's width, and the cluster's words as classes.
    fn output_layer(
        &self,
        cluster: usize,
        hidden: Tensor<2>,
        config: &Config,
        pass: &Pass,
    ) -> (Tensor<2>, Classes<'_>) {
        let (table, rows) = match &self.tables[..] {
            [table] => (table, config.cluster(cluster)),
            tables => (&tables[cluster], 0..config.cluster(cluster).len()),
        };
        let x = match self.output_projections[cluster].as_ref().or(table.projection.as_ref()) {
            Some(projection) => Linear::input_major(projection).apply(hidden, pass),
            None => hidden,
        };
        let weight = Weight::rows(table.output.as_ref().unwrap_or(&table.embeddings), rows.clone());
        (x, Classes { weight, bias: Weight::rows(&table.output_bias, rows) })
    }
}
