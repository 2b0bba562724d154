//! Progress messages.

use std::fmt::Arguments;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_MUTED: AtomicBool = AtomicBool::new(false);

/// Switches [`note!`](crate::note!) off or on for this process.
pub fn mute_notes(is_muted: bool) {
    IS_MUTED.store(is_muted, Ordering::Relaxed);
}

#[doc(hidden)]
pub fn write_note(message: Arguments) {
    if !IS_MUTED.load(Ordering::Relaxed) {
        // One write, so that the lines of several processes do not mix.
        let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
    }
}

/// Like `eprintln!`, but never panics: a closed pipe or terminal must not end a run unsaved.
#[macro_export]
macro_rules! note {
    ($($message:tt)+) => {
        $crate::write_note(format_args!($($message)+))
    };
}
