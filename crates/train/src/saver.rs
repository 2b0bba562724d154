//! Writes checkpoints while training goes on.

use std::sync::Arc;
use std::thread::JoinHandle;

use crate::checkpoint::Snapshot;
use crate::devices::memory::main_memory;
use crate::{Result, Run};

/// Writes one checkpoint at a time.
#[derive(Default)]
pub(crate) struct Saver(Option<JoinHandle<Result<()>>>);

impl Saver {
    /// Waits for the checkpoint before, and starts on the one of `step`. If memory has no room for
    /// training to part from the snapshot, it waits for that one too.
    pub(crate) fn save(
        &mut self,
        run: &Arc<Run>,
        step: usize,
        keep: usize,
        take: impl FnOnce() -> Snapshot,
    ) -> Result<()> {
        self.finish()?;
        let (run, snapshot) = (run.clone(), take());
        // Twice, because the file's pages need room as well.
        let fits = main_memory().is_some_and(|memory| memory.free >= 2 * snapshot.bytes());
        self.0 = Some(std::thread::spawn(move || {
            snapshot.write(&run.checkpoint_path(step))?;
            run.keep_checkpoints(keep)
        }));
        if fits { Ok(()) } else { self.finish() }
    }

    /// The error of a write that has failed by now.
    pub(crate) fn check(&mut self) -> Result<()> {
        if self.0.as_ref().is_some_and(JoinHandle::is_finished) { self.finish() } else { Ok(()) }
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        let joined = self.0.take().map_or(Ok(Ok(())), JoinHandle::join);
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
