//! Each command on a random model.

use std::{fs, io::Read};

use crate::{Outcome, hotset, workspace};

#[test]
fn generate_streams_the_text_of_its_json_and_says_where_the_model_lives() {
    let folder = workspace();
    let line = "generate tiny.gguf -p once -n 30 -t 0.9 -s 4 --top-p 0.95 --min-p 0.01 --repeat-penalty 1.1";
    let result = hotset(folder.path(), line).arg("--json").json();
    assert_eq!(
        (result["tokens"].as_array().unwrap().len(), &result["finish_reason"]),
        (30, &"length".into())
    );
    for extra in ["--threads 1", "--threads 3", "--no-speculate", "--draft tiny.gguf"] {
        let output = hotset(folder.path(), line).args(extra.split(' ')).given(b"");
        assert_eq!(
            String::from_utf8(output.stdout).unwrap(),
            format!("{}\n", result["text"].as_str().unwrap()),
            "{extra}"
        );
        assert!(
            String::from_utf8(output.stderr)
                .unwrap()
                .lines()
                .next()
                .unwrap()
                .contains("of weights")
        );
    }
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let folder = workspace();
    let mut child =
        hotset(folder.path(), "generate tiny.gguf -n 900000 -t 1 --ignore-eos").spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 8]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && String::from_utf8(output.stderr).unwrap().lines().count() == 1
    );
}

#[test]
fn a_text_file_gives_the_same_tokens_however_it_was_saved() {
    let (folder, text) = (workspace(), "naïve 🦀\ntext");
    let expected = hotset(folder.path(), "tokenize tiny.gguf --json -p").arg(text).json();
    let marked = format!("\u{feff}{text}");
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    for bytes in
        [text.into(), marked.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        fs::write(folder.path().join("text"), &bytes).unwrap();
        assert_eq!(hotset(folder.path(), "tokenize tiny.gguf --json -f text").json(), expected);
        assert_eq!(
            hotset(folder.path(), "score tiny.gguf --json -f -").lines(&bytes)[0]["tokens"],
            expected["tokens"]
        );
    }
    let bare = hotset(folder.path(), "tokenize tiny.gguf --json --no-special -f text").json();
    assert_eq!(bare["tokens"].as_array().unwrap()[..], expected["tokens"].as_array().unwrap()[1..]);
    fs::write(folder.path().join("text"), b"caf\xe9").unwrap();
    hotset(folder.path(), "tokenize tiny.gguf -f text").fails(1, &["text is not UTF-8"]);
}

#[test]
fn score_lines_gives_each_line_in_order_and_names_one_that_is_too_long() {
    let folder = workspace();
    let scores =
        hotset(folder.path(), "score tiny.gguf --lines --json -f -").lines(b"one two\r\n\nthree");
    let alone = ["one two", "three"]
        .map(|line| hotset(folder.path(), "score tiny.gguf --json -p").arg(line).json());
    assert!(
        scores.len() == 3
            && scores[0] == alone[0]
            && scores[1]["perplexity"].is_null()
            && scores[2] == alone[1]
    );
    assert_eq!(
        alone[0]["logprobs"].as_array().unwrap().len() + 1,
        alone[0]["tokens"].as_array().unwrap().len()
    );

    let output = hotset(folder.path(), "score tiny.gguf --lines --ctx 8 -f -")
        .given(format!("a\n{}\nb", "a ".repeat(20)).as_bytes());
    let kinds: Vec<_> =
        output.stdout.split(|byte| *byte == b'\n').map(|line| line.get(..5)).collect();
    assert!(
        output.status.code() == Some(1)
            && kinds == [Some(&b"perpl"[..]), Some(b"error"), Some(b"perpl"), None]
    );
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("line 2: 22 tokens do not fit a context of 8")
    );
}

#[test]
fn reports_have_their_keys() {
    let folder = workspace();
    let cases = [
        ("check tiny.gguf --dtype q8_0", "kl top1 perplexity_delta passed"),
        ("info tiny.gguf", "workers tiers placement"),
        ("hw", "cpu isa cores"),
        (
            "bench tiny.gguf -n 8 --prompt-tokens 40 --batch 3 --runs 1 --evict --profile",
            "decode_tok_s prefill_tok_s p50_ms p99_ms bytes_per_token gb_s roofline_gb_s wait_share cores isa cpu evicted_tok_s profile",
        ),
    ];
    for (line, keys) in cases {
        let result = hotset(folder.path(), line).arg("--json").json();
        assert!(keys.split(' ').all(|key| !result[key].is_null()), "{result}");
        assert!(hotset(folder.path(), line).given(b"").status.success());
    }
    let skipped = hotset(folder.path(), "bench tiny.gguf -n 0 --runs 1 --json").json();
    assert!(skipped["decode_tok_s"].is_null() && skipped.get("dram_share").is_some());
}

#[test]
fn bad_input_gets_one_error_with_the_way_out() {
    let folder = workspace();
    let cases: [(&str, i32, &[&str]); 11] = [
        ("generate tiny.gguf --dtype q3", 2, &["q8_0"]),
        ("generate tiny.gguf --cores 3-1", 2, &["like 0-3,8"]),
        ("generate tiny.gguf --top-p 2", 2, &["top-p must be from 0 to 1"]),
        ("generate tiny.gguf --isa sse", 2, &["portable"]),
        ("generate tiny.gguf --cores 9999", 1, &["CPU 9999", "--cores"]),
        ("generate missing.gguf", 1, &["no file or folder `missing.gguf`"]),
        ("generate tiny.gguf -f missing.txt", 1, &["missing.txt"]),
        ("generate tiny.gguf --ctx 3 -p abcdefghijkl", 1, &["context of 3", "--ctx"]),
        ("chat tiny.gguf", 1, &["no chat template"]),
        ("export tiny.gguf -o ./tiny.gguf", 1, &["name another file"]),
        ("export tiny.gguf -o missing/out.gguf", 1, &["cannot write missing/out.gguf"]),
    ];
    cases
        .into_iter()
        .for_each(|(line, code, words)| hotset(folder.path(), line).fails(code, words));
}

#[test]
fn require_cache_counts_the_whole_context_and_force_overrides_it() {
    let folder = workspace();
    let run = |extra: &str| {
        let mut command =
            hotset(folder.path(), format!("generate tiny.gguf -n 1 --threads 1 {extra}").trim());
        command.env("HOTSET_REQUIRE_CACHE", "1");
        command
    };
    run("").fails(1, &["--force"]);
    assert!(run("--force").given(b"").status.success());
}

#[cfg(target_os = "linux")]
#[test]
fn an_export_that_is_killed_or_runs_out_of_room_leaves_the_old_file() {
    let folder = workspace();
    fs::write(folder.path().join("out.gguf"), "old").unwrap();
    // Past the size limit a write fails if the signal is ignored, and kills the process if not.
    for (signal, files_left) in [("trap '' XFSZ", 2..=2), ("ulimit -c 0", 2..=3)] {
        let script = format!("{signal}; ulimit -f 200; exec \"$0\" export tiny.gguf -o out.gguf");
        let mut shell = std::process::Command::new("sh");
        assert!(
            !shell
                .current_dir(folder.path())
                .args(["-c", &script, env!("CARGO_BIN_EXE_hotset")])
                .output()
                .unwrap()
                .status
                .success()
        );
        assert_eq!(fs::read(folder.path().join("out.gguf")).unwrap(), b"old");
        assert!(files_left.contains(&fs::read_dir(folder.path()).unwrap().count()));
    }
}

#[test]
fn generate_keeps_to_a_schema_file_or_a_pattern() {
    let folder = workspace();
    fs::write(folder.path().join("schema.json"), "\u{feff}{\"enum\":\r\n[[1, 2], null]}").unwrap();
    let text =
        hotset(folder.path(), "generate tiny.gguf --json --schema schema.json").json()["text"]
            .take();
    assert!(text == "[1, 2]" || text == "null", "{text}");
    let result =
        hotset(folder.path(), "generate tiny.gguf --json --logprobs 2 --regex [0-9]{3}").json();
    assert!(
        result["text"].as_str().unwrap().parse::<u16>().is_ok()
            && result["alternatives"][0][1].is_array()
    );
    hotset(folder.path(), "generate tiny.gguf --regex (").fails(1, &["cannot constrain"]);
}

#[test]
fn without_a_model_the_built_in_one_writes_english() {
    let folder = workspace();
    let perplexity = |text| {
        hotset(folder.path(), "score --json -p").arg(text).json()["perplexity"].as_f64().unwrap()
    };
    assert!(
        5.0 * perplexity("She was very glad to see him again.")
            < perplexity("Glad again she to very him was see.")
    );
    assert_eq!(hotset(folder.path(), "check --json").json()["passed"], true);
    assert_eq!(
        hotset(folder.path(), "generate --json --ignore-eos -n 9").json()["tokens"]
            .as_array()
            .unwrap()
            .len(),
        9
    );
}

#[test]
fn export_fits_a_size_or_names_one_that_would_work() {
    let folder = workspace();
    let export = |options: &str| {
        hotset(folder.path(), &format!("export tiny.gguf --ctx 32 --json -o out.gguf {options}"))
    };
    export("--fit 1K").fails(1, &["smallest size that would work"]);
    fs::write(folder.path().join("text"), " \r\n").unwrap();
    export("--calibrate text").fails(1, &["text is empty"]);
    assert!(!folder.path().join("out.gguf").exists());
    let result = export("--fit 600K").json();
    assert!(
        (400_000..=600_000).contains(&result["bytes"].as_u64().unwrap())
            && result["kl"].as_f64().unwrap() > 0.0,
        "{result}"
    );
}

#[cfg(feature = "train")]
#[test]
fn train_writes_a_model_that_generates() {
    let folder = workspace();
    let text: String = (0..9000).map(|line| format!("Line {line}.\n")).collect();
    fs::write(folder.path().join("text"), text).unwrap();
    let result = hotset(folder.path(), "train text --fit 300K --steps 2 --json -o a.gguf").json();
    assert_eq!(result["curve"].as_array().unwrap().len(), 2);
    assert_eq!(
        hotset(folder.path(), "generate a.gguf --json --ignore-eos -n 3").json()["finish_reason"],
        "length"
    );
}

#[test]
fn lines_may_end_in_any_way() {
    let folder = workspace();
    let score = |text: &str| {
        hotset(folder.path(), "score tiny.gguf --lines --json -f -").lines(text.as_bytes())
    };
    let expected = score("one two\n\nthree four\nfive\n");
    assert_eq!(expected.len(), 4);
    for ending in ["\r\n", "\r"] {
        assert_eq!(score(&["one two", "", "three four", "five", ""].join(ending)), expected);
    }
}
