//! The `hotset` program, run as its users run it.

mod commands;
mod completions;
mod hub;
mod real_models;
mod tiers;

use std::{
    io::Write,
    path::Path,
    process::{Command, Output, Stdio},
};

use hotset_format::{Checkpoint, Precision, export};
use serde_json::Value;
use tempfile::TempDir;

/// A folder that holds a random model, `tiny.gguf`.
fn workspace() -> TempDir {
    let config = r#"{"model_type": "llama", "vocab_size": 3000, "hidden_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "max_position_embeddings": 1000000}"#;
    let (checkpoint, folder) = (Checkpoint::synthetic(config, 3).unwrap(), TempDir::new().unwrap());
    export(
        &checkpoint,
        &checkpoint.synthetic_text(),
        Precision::default(),
        &folder.path().join("tiny.gguf"),
    )
    .unwrap();
    folder
}

/// `arguments` are split at spaces.
fn hotset(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hotset"));
    command.current_dir(folder).args(arguments.split(' ')).env_remove("HOTSET_REQUIRE_CACHE");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

trait Outcome {
    fn given(&mut self, stdin: &[u8]) -> Output;

    /// The JSON on each line of a successful run.
    fn lines(&mut self, stdin: &[u8]) -> Vec<Value> {
        let output = self.given(stdin);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout)
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    fn json(&mut self) -> Value {
        let [only] = self.lines(b"").try_into().unwrap();
        only
    }

    /// Asserts that it exits with `code`, and with one error that has each of `words`.
    fn fails(&mut self, code: i32, words: &[&str]) {
        let output = self.given(b"");
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(code) && message.matches("error: ").count() == 1,
            "{message}"
        );
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
}

impl Outcome for Command {
    fn given(&mut self, stdin: &[u8]) -> Output {
        let mut child = self.spawn().unwrap();
        child.stdin.take().unwrap().write_all(stdin).unwrap();
        child.wait_with_output().unwrap()
    }
}
