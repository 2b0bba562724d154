//! One training step for any list of devices, with evaluation, metrics and checkpoints.
//!
//! A run is defined by its [`Task`], [`Plan`] and seed, and not by the hardware. A [`Team`] holds a
//! replica of the model on each device, and [`train`] drives it inside burn-train's learner.

mod checkpoint;
mod cluster;
mod devices;
mod display;
mod exchange;
mod loss_scale;
mod placement;
mod plan;
mod replica;
mod run;
mod saver;
pub mod scores;
mod stream;
mod task;
mod team;
mod tensorboard;
mod trainer;

pub use checkpoint::{Best, Checkpoint};
pub use cluster::{Cluster, Place};
pub use devices::{Backend, Hardware, checks_devices, choose_precision};
pub use kiln_hub::{Error, Result};
pub use kiln_ops::optimizer::Rule;
pub use kiln_ops::{Pass, Precision};
pub use placement::{Placement, Purpose};
pub use plan::{Optimizer, Plan, Saving, Schedule, Shape};
pub use run::Run;
pub use task::{Batches, Footprint, Losses, Score, Task, Totals};
pub use team::{StepReport, Team};
pub use trainer::{Outcome, Profiled, train};
