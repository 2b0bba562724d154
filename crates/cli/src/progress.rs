//! Progress bars, which show only in a terminal and vanish when dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

fn styled(bar: ProgressBar, template: &str, phase: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    bar.with_style(style).with_message(phase.to_owned()).with_finish(ProgressFinish::AndClear)
}

pub fn counting(phase: &str, len: usize) -> ProgressBar {
    styled(ProgressBar::new(len as u64), "{msg} {wide_bar} {pos}/{len} {eta}", phase)
}

/// For a phase of unknown length.
pub fn waiting(phase: &str) -> ProgressBar {
    let bar = styled(ProgressBar::new_spinner(), "{spinner} {msg} {elapsed}", phase);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}
