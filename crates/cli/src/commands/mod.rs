//! One function for each command.

mod check;
mod eval;
mod generate;
mod job;
mod list;
mod lr_find;
mod predict;
mod profile;
mod report;
mod train;

pub use self::check::{check, check_once};
pub use self::eval::eval;
pub use self::generate::generate;
pub use self::list::{devices, recipes};
pub use self::lr_find::lr_find;
pub use self::predict::predict;
pub use self::report::report;
pub use self::train::{Stage, resume, train};
