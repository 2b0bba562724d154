//! Progress messages.

/// Like `eprintln!`, but never panics: a closed pipe or terminal must not end a run unsaved.
#[macro_export]
macro_rules! note {
    ($($message:tt)+) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($message)+);
    }};
}
