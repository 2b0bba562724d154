//! The whole state of a run, in one safetensors file. `docs/runs.md` gives the format.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::tensor::Tensor;
use kiln_hub::{Weights, files, refuse};
use kiln_ops::{HostValues, flat_values};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::loss_scale::LossScale;
use crate::stream::{Held, stream};
use crate::{Cluster, Error, Result, Task, Team};

const FORMAT: u32 = 1;

/// The best validation so far, whose weights are in `model/`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Best {
    /// The step that it followed.
    pub step: usize,
    /// Its scores by name.
    pub scores: BTreeMap<String, f64>,
}

/// How far a run has come. The position in the data, dropout and the rate all follow from `step`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// The steps that are done.
    pub(crate) step: usize,
    /// The step after which the last complete validation ran.
    pub(crate) validated: usize,
    pub(crate) best: Option<Best>,
    /// The validations since the best.
    #[serde(default)]
    pub(crate) since_best: usize,
    pub(crate) last_loss: Option<f64>,
    /// The length of `metrics.jsonl`.
    pub(crate) metrics_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct State {
    progress: Progress,
    updates: u64,
    loss_scale: Option<LossScale>,
    fingerprints: BTreeMap<String, String>,
    /// Of each tensor, by name.
    checksums: BTreeMap<String, String>,
}

pub(crate) fn checksum<T: bytemuck::NoUninit>(values: &[T]) -> String {
    format!("{:016x}", xxh3_64(bytemuck::cast_slice(values)))
}

/// A run's state at one step. On the CPU it shares its tensors with training, which copies each
/// when it first changes it.
pub(crate) struct Snapshot {
    held: Vec<Held>,
    /// Without its checksums.
    state: State,
}

impl Snapshot {
    /// What each example carries, which the leader gets from all ranks. Each of them calls this.
    pub(crate) fn carried<M>(team: &Team<M>) -> Vec<Held> {
        // Replicas and their micro-batches are in the order of their examples.
        let parts: Vec<_> =
            team.replicas.iter().flat_map(|replica| replica.carried.values()).collect();
        let cluster = team.placement.cluster();
        // A rank with no examples has no tensors to take the shapes from.
        let own = parts.iter().take(1).copied().flatten().map(Tensor::dims);
        let shapes = cluster.gather(&own.collect::<Vec<_>>()).into_iter().max().unwrap_or_default();
        let joined = |(index, [_, rows, width]): (usize, [usize; 3])| {
            let own: Vec<_> =
                parts.iter().map(|part| HostValues::of(part[index].clone())).collect();
            let own = own.iter().map(|values| &values[..]).collect::<Vec<_>>().concat();
            let all = cluster.collect(own);
            (format!("carried.{index}"), vec![all.len() / (rows * width), rows, width], all.into())
        };
        shapes.into_iter().enumerate().map(joined).collect()
    }

    pub(crate) fn of<T: Task>(
        task: &T,
        team: &Team<T::Model>,
        progress: &Progress,
        carried: Vec<Held>,
    ) -> Self {
        let mut held = carried;
        let mut hold = |name: String, tensor: &Tensor<1>| {
            held.push((name, tensor.dims().into(), HostValues::of(tensor.clone())))
        };
        let parameters = flat_values(team.model()).into_iter().zip(&team.replicas[0].moments);
        for (name, ((_, weight), moments)) in
            task.parameter_names(team.model()).iter().zip(parameters)
        {
            hold(format!("weight.{name}"), &weight);
            moments
                .iter()
                .enumerate()
                .for_each(|(order, moment)| hold(format!("moment{}.{name}", order + 1), moment));
        }
        let state = State {
            progress: progress.clone(),
            updates: team.updates,
            loss_scale: Some(team.loss_scale),
            fingerprints: task.fingerprints(),
            checksums: BTreeMap::new(),
        };
        Self { held, state }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.held.iter().map(|(.., values)| size_of_val(&values[..]) as u64).sum()
    }

    pub(crate) fn write(self, path: &Path) -> Result<()> {
        let Self { held, mut state } = self;
        state.checksums =
            held.iter().map(|(name, _, values)| (name.clone(), checksum(values))).collect();
        let state = serde_json::to_string(&state).map_err(|cause| Error::writing(path, cause))?;
        let notes = [
            ("kiln_format", FORMAT.to_string()),
            ("state_checksum", checksum(state.as_bytes())),
            ("state", state),
        ];
        let notes = HashMap::from(notes.map(|(key, note)| (key.into(), note)));
        files::replace_with(path, |partial| stream(partial, held, notes))
    }
}

/// A checkpoint that has been checked against its checksums.
pub struct Checkpoint {
    file: Weights,
    state: State,
}

impl Checkpoint {
    /// The inner error says how the file is damaged; the outer, why no other one should be tried.
    pub(crate) fn open(path: &Path) -> Result<Result<Self, String>> {
        std::fs::File::open(path).map_err(|cause| Error::reading(path, cause))?;
        let Ok(file) = Weights::safetensors(path) else {
            return Ok(Err("it is cut short, or its header is broken".into()));
        };
        if let Some(format) = file
            .note("kiln_format")
            .and_then(|format| format.parse::<u32>().ok())
            .filter(|&format| format > FORMAT)
        {
            refuse!(
                "{} has format {format}, and this kiln reads up to {FORMAT}. Use a newer kiln.",
                path.display()
            );
        }
        let state = file
            .note("state")
            .filter(|state| file.note("state_checksum") == Some(&checksum(state.as_bytes())));
        let Some(state) = state.and_then(|state| serde_json::from_str::<State>(state).ok()) else {
            return Ok(Err("its state fails its checksum".into()));
        };
        for (name, expected) in &state.checksums {
            if !file.read(name).is_ok_and(|values| checksum(&values) == *expected) {
                return Ok(Err(format!("{name} fails its checksum")));
            }
        }
        Ok(Ok(Self { file, state }))
    }

    /// The leader's checkpoint, `own`, in every process. They all read it from the same path.
    pub fn of_leader(cluster: Cluster, own: Option<Self>) -> Result<Option<Self>> {
        let path = own.as_ref().map(|own| own.file.path().to_string_lossy()).unwrap_or_default();
        let path = String::from_utf8_lossy(&cluster.of_leader(path.as_bytes())).into_owned();
        if cluster.is_leader() || path.is_empty() {
            return Ok(own);
        }
        Self::open(path.as_ref())?.map(Some).map_err(|damage| Error::damaged(path.as_ref(), damage))
    }

    /// The steps that are done.
    pub fn step(&self) -> usize {
        self.state.progress.step
    }

    /// Refuses `task` unless it has the data and the parameters that were saved.
    pub fn check<T: Task>(&self, task: &T, model: &T::Model) -> Result<()> {
        let path = self.file.path().display();
        for (part, fingerprint) in task.fingerprints() {
            if self.state.fingerprints.get(&part).is_some_and(|saved| *saved != fingerprint) {
                refuse!(
                    "the {part} data is not what {path} was made with. Pass data= and valid= with the original files, or start a new run with model= set to this one."
                );
            }
        }
        for (name, (_, weight)) in task.parameter_names(model).iter().zip(flat_values(model)) {
            if self.file.shape(&format!("weight.{name}")) != Some(&weight.dims()) {
                refuse!(
                    "{path} has no {name} of this model's size. Undo the changes to the run's config.toml."
                );
            }
        }
        Ok(())
    }

    /// Puts the saved state into `team`, whatever devices it was saved from.
    pub(crate) fn restore<T: Task>(self, task: &T, team: &mut Team<T::Model>) -> Result<Progress> {
        self.check(task, team.model())?;
        let has = |name: &String| self.state.checksums.contains_key(name);
        let read = |name: &str| self.file.read(name).map(HostValues::from);
        let names = task.parameter_names(team.model());
        let weights: Vec<_> =
            names.iter().map(|name| read(&format!("weight.{name}"))).collect::<Result<_>>()?;
        for replica in &mut team.replicas {
            let device = replica.device.clone();
            replica.change_weights(|index, weight| *weight = weights[index].to_tensor(&device));
        }
        for (index, name) in names.iter().enumerate() {
            for moment in (1..).map(|order| format!("moment{order}.{name}")).take_while(has) {
                let moment = read(&moment)?;
                team.replicas.iter_mut().for_each(|replica| {
                    replica.moments[index].push(moment.to_tensor(&replica.device))
                });
            }
        }

        let parts = team.parts(task.training(), self.step());
        for name in (0..).map(|index| format!("carried.{index}")).take_while(has) {
            let Some(&[examples, rows, width]) = self.file.shape(&name) else {
                return Err(Error::damaged(
                    self.file.path(),
                    format!("{name} is not three-dimensional"),
                ));
            };
            if examples != task.training().examples(self.step()) {
                refuse!(
                    "{} was made with batch={examples}. Undo the changes to the run's config.toml.",
                    self.file.path().display()
                );
            }
            let all = read(&name)?;
            for (replica, parts) in team.replicas.iter_mut().zip(&parts) {
                for part in parts {
                    let values = HostValues::from(
                        all[part.start * rows * width..part.end * rows * width].to_vec(),
                    );
                    let tensor =
                        values.to_tensor(&replica.device).reshape([part.len(), rows, width]);
                    replica.carried.entry(part.start).or_default().push(tensor);
                }
            }
        }
        team.updates = self.state.updates;
        team.loss_scale = self.state.loss_scale.unwrap_or(LossScale::START);
        Ok(self.state.progress)
    }
}
