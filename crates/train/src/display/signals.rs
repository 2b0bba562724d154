//! SIGINT, SIGTERM and SIGHUP as requests to save and stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::{Error, Result};

struct Flags {
    is_raised: Arc<AtomicBool>,
    /// A handler cannot be taken back, so outside training it does what the default would.
    is_idle: Arc<AtomicBool>,
}

static FLAGS: LazyLock<std::io::Result<Flags>> = LazyLock::new(|| {
    let flags = Flags { is_raised: Arc::default(), is_idle: Arc::new(true.into()) };
    for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up()) {
        flag::register_conditional_default(signal, flags.is_idle.clone())?;
        flag::register(signal, flags.is_raised.clone())?;
    }
    Ok(flags)
});

/// SIGHUP, unless the process was told to outlive its terminal, as `nohup` does.
#[allow(unsafe_code)]
fn hang_up() -> Option<std::ffi::c_int> {
    #[cfg(unix)]
    {
        // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it.
        let current = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        (current != libc::SIG_IGN).then_some(libc::SIGHUP)
    }
    #[cfg(not(unix))]
    None
}

/// While this lives, the signals only raise a flag.
pub(super) struct Signals(&'static Flags);

impl Signals {
    pub(super) fn listen() -> Result<Self> {
        let flags = FLAGS
            .as_ref()
            .map_err(|cause| Error::Failure(format!("cannot listen for signals: {cause}.")))?;
        flags.is_raised.store(false, Ordering::SeqCst);
        flags.is_idle.store(false, Ordering::SeqCst);
        Ok(Self(flags))
    }

    pub(super) fn were_raised(&self) -> bool {
        self.0.is_raised.load(Ordering::SeqCst)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.0.is_idle.store(true, Ordering::SeqCst);
    }
}

/// burn's dashboard puts the terminal in raw mode, where Ctrl-C is a key, and binds nothing to it.
/// This makes it a signal again. The dashboard restores the terminal when it closes.
pub(super) fn let_control_c_through() {
    #[cfg(unix)]
    {
        use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
        let terminal = std::io::stdout();
        if let Ok(mut modes) = tcgetattr(&terminal)
            && !modes.local_modes.contains(LocalModes::ISIG)
        {
            modes.local_modes |= LocalModes::ISIG;
            // If this fails, the dashboard's own `q` still stops the run.
            let _ = tcsetattr(&terminal, OptionalActions::Now, &modes);
        }
    }
}
