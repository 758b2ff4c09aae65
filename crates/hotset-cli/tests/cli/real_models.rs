//! Real checkpoints from the hub. The expected ids and figures are `transformers`'.

use serde_json::json;
use tempfile::TempDir;

use crate::{Outcome, hotset};

#[test]
#[ignore = "downloads a model"]
fn pythia_passes_the_gates_though_its_keys_share_a_large_offset() {
    let folder = TempDir::new().unwrap();
    for dtype in ["f16", "q8_0", "q4_0"] {
        assert_eq!(
            hotset(folder.path(), "check EleutherAI/pythia-14m --json --dtype").arg(dtype).json()["passed"],
            true
        );
    }
    hotset(folder.path(), "export pythia-14m -o a.gguf --json").json();
    for model in ["pythia-14m", "a.gguf"] {
        let result = hotset(folder.path(), &format!("generate {model} -n 8 --json -p"))
            .arg("Once upon a time")
            .json();
        assert_eq!(result["tokens"], json!([13, 359, 452, 247, 1643, 2909, 281, 755]));
    }
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_holds_a_conversation() {
    let folder = TempDir::new().unwrap();
    let turns = hotset(folder.path(), "chat SmolLM2-135M-Instruct --json")
        .lines(b"What is the capital of France?\nAnd of Italy?\n");
    let found: Vec<_> = turns
        .iter()
        .map(|turn| json!([turn["prompt_tokens"], turn["text"], turn["finish_reason"]]))
        .collect();
    assert_eq!(
        found,
        [
            json!([37, "The capital of France is Paris.", "stop"]),
            json!([59, "The capital of Italy is Rome.", "stop"])
        ]
    );
}

#[test]
#[ignore = "downloads a model"]
fn gpt2_refuses_one_token_past_its_context() {
    let folder = TempDir::new().unwrap();
    hotset(folder.path(), "generate gpt2 -n 1 -p")
        .arg(" a".repeat(1025))
        .fails(1, &["1025 tokens", "context of 1024"]);
    let result =
        hotset(folder.path(), "generate gpt2 -n 5 --json -p").arg(" a".repeat(1024)).json();
    assert_eq!((&result["text"], &result["finish_reason"]), (&json!(" a"), &json!("length")));
}
