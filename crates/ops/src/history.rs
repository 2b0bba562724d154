//! The newest rows of sequences that grow: a memory, or a cache of keys and values.

use std::ops::Range;

use burn::tensor::Tensor;

use crate::{Pass, cpu};

/// The last `keep` rows of each lane of `old` followed by `columns` of `new`, outside autodiff;
/// `None` if `keep` is 0. All are `[lanes, rows, width]`.
pub fn newest_rows(
    old: Option<Tensor<3>>,
    new: Tensor<3>,
    columns: Range<usize>,
    keep: usize,
    pass: &Pass,
) -> Option<Tensor<3>> {
    if keep == 0 {
        return None;
    }
    let [lanes, new_rows, _] = new.dims();
    let constant = |rows: Tensor<3>| pass.cast(rows.without_autodiff());
    let old = old.filter(|_| keep > new_rows).map(constant);
    assert!(old.iter().all(|old| old.dims()[0] == lanes && old.dims()[2] == columns.len()));
    let new = constant(new);
    #[cfg(feature = "gpu")]
    if pass.uses_gpu_kernels(&new.device()) {
        return Some(crate::gpu::history::newest_rows(old, new, columns, keep));
    }
    if pass.uses_cpu_kernels(&new.device()) {
        return Some(cpu::in_precision!(pass, cpu::history::newest_rows, old, new, columns, keep));
    }
    let last = |rows: Tensor<3>, keep: usize| {
        let len = rows.dims()[1];
        rows.narrow(1, len.saturating_sub(keep), keep.min(len))
    };
    let new = last(new.narrow(2, columns.start, columns.len()), keep);
    Some(match old {
        Some(old) => Tensor::cat(vec![last(old, keep - new_rows), new], 1),
        None => new,
    })
}
