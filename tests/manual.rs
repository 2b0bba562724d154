//! Runs each `kiln` command in the manual's shell blocks, with tiny models and data.

use crate::support::{Sandbox, output_of, repository};

/// What makes `line` small. Later settings win, so the line's own are still read and checked.
fn shrinking(line: &str) -> String {
    let words: Vec<_> = line.split_whitespace().collect();
    let small_xl = "data=corpus batch=2 seq_len=8 mem_len=8 arch.n_layer=1 arch.d_model=8 \
                    arch.d_embed=8 arch.d_inner=8 arch.n_head=1";
    let own = match words[1..] {
        ["train", "mlm", ..] if !line.contains("model=") => {
            "tokenizer=words steps=2 batch=2 seq_len=8".into()
        }
        ["train", "wt103" | "mine.toml" | "demo", ..] => format!("{small_xl} steps=2"),
        ["train", "gpt2", ..] => "model=format-1/gpt2 steps=2".into(),
        ["train", "mrpc", ..] => "model=format-1/mlm data=pairs.csv steps=2".into(),
        ["train", ..] => "model=format-1/mlm steps=2".into(),
        ["eval", "gpt2", ..] => "model=format-1/gpt2".into(),
        ["resume", ..] => "steps=3".into(),
        ["eval" | "predict" | "generate", ..] => String::new(),
        _ => return String::new(),
    };
    format!("{own} devices=cpu")
}

#[test]
fn every_command_in_the_manual_runs() {
    let pages =
        std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|ending| ending == "md"));
    let mut count = 0;
    for page in pages.chain([repository().join("README.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        let blocks = text.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
        let commands = blocks.flat_map(str::lines).filter_map(|line| {
            let line = line.split(" #").next().unwrap();
            // Under a launcher, the command is run alone.
            let is_kiln = ["kiln ", "mpirun ", "srun "].iter().any(|start| line.starts_with(start));
            is_kiln.then(|| &line[line.find("kiln ").unwrap()..])
        });
        let sandbox = furnished();
        if !text.contains("out=runs/base") && text.contains("runs/base") {
            sandbox.train_tiny("runs/base", "steps=2");
        }
        for line in commands {
            let script = format!("kiln() {{ \"$0\" \"$@\" {}; }}; {line}", shrinking(line));
            output_of(sandbox.program("sh").args(["-c", &script, env!("CARGO_BIN_EXE_kiln")]));
            count += 1;
        }
    }
    assert!(count >= 25, "only {count} commands were found");
}

/// Has the files that the manual's examples name.
fn furnished() -> Sandbox {
    let sandbox = Sandbox::with_stored();
    for (name, like) in
        [("reviews.csv", "rows.csv"), ("new.csv", "rows.csv"), ("held-back.txt", "text.txt")]
    {
        sandbox.write(name, sandbox.read(like));
    }
    sandbox.write("notes.txt", sandbox.read("text.txt"));
    sandbox.write(
        "pairs.csv",
        format!("sentence1,sentence2,label\n{}", "cat,dog,0\ndog,dog,1\n".repeat(9)),
    );
    for name in ["train", "dev_matched", "dev_mismatched", "test_matched", "test_mismatched"] {
        sandbox.write(
            &format!("glue/MNLI/{name}.tsv"),
            "sentence1\tsentence2\tgold_label\ncat\tdog\tneutral\n",
        );
    }
    sandbox
}

#[test]
fn help_has_examples_and_completions_know_commands_and_recipes() {
    let sandbox = Sandbox::new();
    for command in [
        "train", "resume", "eval", "predict", "generate", "lr-find", "report", "recipes", "devices",
    ] {
        let help = output_of(&mut sandbox.command(&format!("{command} --help")));
        assert!(help.contains(&format!("Examples:\n  kiln {command}")), "{help}");
    }
    sandbox.write("kiln.bash", output_of(&mut sandbox.command("completions bash")));
    let complete = |words: &str| {
        let script = format!(
            ". ./kiln.bash; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _kiln kiln ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        output_of(sandbox.program("bash").args(["-c", &script]))
    };
    assert_eq!(
        [complete("kiln res"), complete("kiln train wt1")],
        ["resume\n", "wt103 wt103-large\n"]
    );
}
