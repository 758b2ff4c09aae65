//! Models that do not fit where they would like to be.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::{Outcome, hotset, workspace};

const TEXT: &str = "The invention of the printing press changed how books were made and sold.";

/// The budget that a refusal of `arguments` names.
fn minimum(arguments: &str) -> u64 {
    let output = hotset(".".as_ref(), arguments).given(b"");
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    let size = message.split_once("needs at least ").and_then(|rest| rest.1.split_once("MiB"));
    size.expect(&message).0.parse::<u64>().unwrap() << 20
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "downloads a model"]
fn the_least_budget_is_kept_and_changes_no_result() {
    let run =
        |arguments: &str| hotset(".".as_ref(), &format!("{arguments} --json -p")).arg(TEXT).json();
    let (score, generate) =
        ("score SmolLM2-135M-Instruct", "generate SmolLM2-135M-Instruct -n 20 -t 0");
    let least = minimum(&format!("{generate} --ram 1M -p a"));
    assert!(least < 200 << 20, "{least}");
    assert_eq!(run(&format!("{score} --ram {least}")), run(score));

    for budget in [least, least + (90 << 20)] {
        let mut child = hotset(".".as_ref(), &format!("{generate} --ram {budget} --json -p"))
            .arg(TEXT)
            .spawn()
            .unwrap();
        let peak = || {
            let status = fs::read_to_string(format!("/proc/{}/status", child.id())).ok()?;
            std::thread::sleep(std::time::Duration::from_millis(2));
            status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()
        };
        let peak = std::iter::from_fn(peak).max().unwrap() << 10;
        let found: serde_json::Value =
            serde_json::from_reader(child.stdout.take().unwrap()).unwrap();
        assert!(
            child.wait().unwrap().success() && budget / 2 < peak && peak <= budget,
            "{peak} of {budget}"
        );
        assert_eq!(found["tokens"], run(generate)["tokens"]);
    }
}

#[test]
fn info_plans_a_70b_from_its_config_alone() {
    let folder = TempDir::new().unwrap();
    let config = json!({"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let info = hotset(folder.path(), "info . --dtype q4_0 --ram 4G --json").json();
    let [ram, disk] = ["ram", "disk"].map(|tier| info["tier_bytes"][tier].as_u64().unwrap());
    assert!(
        info["parameters"] == 70_553_706_496u64 && ram < 4_000_000_000 && disk > 35_000_000_000,
        "{info}"
    );
    assert!(info["predicted_tok_s"].as_f64().is_some_and(|rate| 0.0 < rate && rate < 1.0));
    hotset(folder.path(), "generate . -p a").fails(1, &["safetensors"]);
}

#[test]
#[cfg(feature = "hwloc")]
fn info_predicts_a_larger_machine_to_be_faster() {
    let folder = TempDir::new().unwrap();
    let config = json!({"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "torch_dtype": "bfloat16"});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let [small, large] = [
        "l3:1(size=8MiB) l2:4(size=1MiB) core:1 pu:1",
        "l3:12(size=96MiB) l2:8(size=1MiB) core:1 pu:2",
    ]
    .map(|machine| hotset(folder.path(), "info . --json --topology").arg(machine).json());
    assert_eq!((&small["tiers"]["ram"], &large["tiers"]["cache"]), (&json!(1.0), &json!(1.0)));
    assert!(large["predicted_tok_s"].as_f64() > small["predicted_tok_s"].as_f64());
    hotset(folder.path(), "info . --topology nonsense").fails(1, &["hwloc"]);
}

#[test]
#[cfg(all(feature = "gpu", target_os = "linux"))]
fn without_a_driver_only_the_gpu_fails() {
    let folder = workspace();
    let blind = |arguments: &str| {
        let mut command = hotset(folder.path(), arguments);
        command.env("VK_ICD_FILENAMES", "none").env("VK_DRIVER_FILES", "none");
        command
    };
    blind("generate tiny.gguf --device gpu -p a").fails(1, &["no GPU", "--device cpu"]);
    blind("generate tiny.gguf --vram 1G -p a").fails(1, &["--device gpu"]);
    assert_eq!(blind("hw --json").json()["gpus"], json!([]));
    assert_eq!(
        blind("generate tiny.gguf -n 3 --ignore-eos --json -p a").json()["finish_reason"],
        "length"
    );
    assert_ne!(hotset(folder.path(), "hw --json").json()["gpus"], json!([]));
}

#[test]
#[cfg(feature = "gpu")]
#[ignore = "downloads a model"]
fn smollm2_answers_through_the_gpu_in_all_three_tiers() {
    let model = "SmolLM2-135M-Instruct --dtype q8_0 --head-dtype q8_0 --device gpu";
    let vram = minimum(&format!("info {model} --vram 1M")) + (30 << 20);
    let ram = minimum(&format!("info {model} --vram {vram} --ram 1M")) + (40 << 20);
    let small = format!("{model} --vram {vram} --ram {ram}");
    let info = hotset(".".as_ref(), &format!("info {small} --json")).json();
    assert!(
        ["gpu", "ram", "disk"].iter().all(|tier| info["tiers"][tier].as_f64() > Some(0.05)),
        "{info}"
    );
    assert!(info["gpu_bytes"].as_u64() <= Some(vram));

    let answer = |arguments: &str| {
        hotset(".".as_ref(), &format!("chat {arguments} --logprobs 0 --json -p"))
            .arg("What is the capital of France?")
            .json()
    };
    let [resident, streamed, shared] = [model, &format!("{small} --gpu-only"), &small].map(answer);
    assert_eq!(resident["text"], "The capital of France is Paris.");
    assert_eq!(
        (&streamed["logprobs"], &shared["text"]),
        (&resident["logprobs"], &resident["text"])
    );
}
