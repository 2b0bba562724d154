//! The dashboard in a real terminal.

use crate::support::{MODELS, Sandbox, output_of, wait_until};

/// A tmux server of the sandbox's own, with a shell in it.
struct Terminal<'a>(&'a Sandbox);

impl<'a> Terminal<'a> {
    fn open(sandbox: &'a Sandbox) -> Self {
        let terminal = Self(sandbox);
        terminal.tmux(&["new-session", "-d", "-x", "150", "-y", "45", "sh"]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        output_of(
            self.0.program("tmux").args(["-u", "-f", "/dev/null", "-S", "tmux"]).args(arguments),
        )
    }

    fn wait_for(&self, parts: &[&str]) {
        wait_until(&parts.join(", "), || {
            let screen = self.tmux(&["capture-pane", "-p", "-J"]);
            assert!(!screen.contains("panicked"), "{screen}");
            parts.iter().all(|part| screen.contains(part))
        });
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let _ = self.0.program("tmux").args(["-S", "tmux", "kill-server"]).status();
    }
}

#[test]
#[ignore = "needs tmux"]
fn the_dashboard_takes_keys_and_resizing_and_control_c_saves_and_restores_the_terminal() {
    for model in MODELS {
        let sandbox = Sandbox::with_stored();
        let (terminal, kiln) = (Terminal::open(&sandbox), env!("CARGO_BIN_EXE_kiln"));
        let train = format!("'{kiln}' train {model}.toml out=run steps=9000000 eval_every=500");
        let line =
            format!("trap : INT; stty -g > before; {train}; s=$?; stty -g > after; echo status $s");
        // The arrows come before there is any metric.
        terminal.tmux(&["send-keys", &line, "Enter", "Right", "Left", "Up"]);
        let score = if model == "classify" { "accuracy" } else { "perplexity" };
        let gauges =
            ["loss", "learning rate", "gradient norm", "tokens a second", "memory in GB", score];
        terminal.wait_for(&gauges);
        terminal.tmux(&["send-keys", "Right", "Down", "Right", "Left"]);
        for [width, height] in [["12", "4"], ["170", "50"]] {
            terminal.tmux(&["resize-window", "-x", width, "-y", height]);
            let enough = sandbox.logged("run") + 50_000;
            wait_until("training goes on", || sandbox.logged("run") > enough);
        }
        terminal.wait_for(&gauges);
        terminal.tmux(&["send-keys", "C-c"]);
        terminal.wait_for(&["kiln resume run", "status 130"]);
        assert_eq!(sandbox.text("after"), sandbox.text("before"));
        assert_eq!(
            terminal.tmux(&["display-message", "-p", "#{alternate_on}#{cursor_flag}"]),
            "01\n"
        );
        let steps = sandbox.metric("run", "train", "step").len();
        assert!(sandbox.path(&format!("run/checkpoints/step-{steps:08}.safetensors")).exists());
    }
}
