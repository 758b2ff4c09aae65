//! Downloads, from a stand-in for the hub on loopback.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
};

use crate::{Outcome, hotset, workspace};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves `model` as `org/open/tiny.gguf`, and behind a token as `org/gated/tiny.gguf`; and two
/// checkpoints that have only a config. Returns its address, and the requests that it has had.
fn serve(model: Vec<u8>) -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, log) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (address, requests) = (format!("http://{}", listener.local_addr().unwrap()), log.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let Some(request) = lines.first() else { continue };
            log.lock().unwrap().push(request.clone());
            let has = |part: &str| request.contains(part);
            let pickled = br#"{"model_type": "gpt2", "vocab_size": 9, "n_embd": 8, "n_head": 1, "n_layer": 1}"#;
            let (status, body): (_, &[u8]) = match () {
                () if has("/gated/")
                    && !lines.iter().any(|line| line.ends_with("Bearer secret")) =>
                {
                    ("401 Unauthorized", b"")
                }
                () if has("/tiny.gguf") => ("200 OK", &model),
                () if has("/pickled/") && has("/config.json") => ("200 OK", pickled),
                () if has("/exotic/") && has("/config.json") => {
                    ("200 OK", br#"{"model_type": "mamba"}"#)
                }
                () => ("404 Not Found", b""),
            };
            let len = body.len();
            let head = format!(
                "HTTP/1.1 {status}\r\nContent-Length: {len}\r\nETag: \"e{len}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close\r\n\r\n"
            );
            let _ = stream.write_all(
                &[head.as_bytes(), if request.starts_with("GET") { body } else { b"" }].concat(),
            );
        }
    });
    (address, requests)
}

fn generate(folder: &Path, endpoint: &str, model: &str) -> Command {
    let mut command = hotset(folder, &format!("generate {model} -n 3 --json"));
    command
        .env("HF_ENDPOINT", endpoint)
        .env("HF_HOME", folder.join("home"))
        .env("NO_PROXY", "127.0.0.1");
    ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"]
        .iter()
        .for_each(|name| _ = command.env_remove(name));
    command
}

#[test]
fn a_model_is_fetched_once_and_then_works_offline() {
    let folder = workspace();
    let (address, requests) = serve(std::fs::read(folder.path().join("tiny.gguf")).unwrap());
    let run = |model: &str| generate(folder.path(), &address, model);
    run("org/open/tiny.gguf")
        .env("HF_HUB_OFFLINE", "1")
        .fails(1, &["not cached", "HF_HUB_OFFLINE"]);
    assert!(requests.lock().unwrap().is_empty());

    let expected = run("tiny.gguf").json()["tokens"].take();
    assert_eq!(run("org/open/tiny.gguf").json()["tokens"], expected);
    assert!(
        folder
            .path()
            .join(format!("home/hub/models--org--open/snapshots/{COMMIT}/tiny.gguf"))
            .exists()
    );
    requests.lock().unwrap().clear();
    assert_eq!(run("org/open/tiny.gguf").json()["tokens"], expected);
    assert_eq!(
        run(&format!("org/open/tiny.gguf@{COMMIT}")).env("HF_HUB_OFFLINE", "1").json()["tokens"],
        expected
    );
    assert!(requests.lock().unwrap().is_empty());

    run("org/open/tiny.gguf@v2").json();
    assert!(requests.lock().unwrap()[0].contains("/org/open/resolve/v2/tiny.gguf"));
}

#[test]
fn each_failure_names_its_cause() {
    let folder = workspace();
    let (address, requests) = serve(std::fs::read(folder.path().join("tiny.gguf")).unwrap());
    let run = |model: &str| generate(folder.path(), &address, model);
    run("org/gated/tiny.gguf").fails(1, &["gated", "HF_TOKEN"]);
    run("org/gated/tiny.gguf").env("HF_TOKEN", "secret").json();
    run("org/missing").fails(1, &["org/missing", "check the name"]);
    run("org/pickled").fails(1, &["save_pretrained"]);

    requests.lock().unwrap().clear();
    run("org/exotic").fails(1, &["`mamba` models are not supported"]);
    run("models/typo.gguf").fails(1, &["no file or folder"]);
    assert!(
        !requests
            .lock()
            .unwrap()
            .iter()
            .any(|request| request.contains("safetensors") || request.contains("typo"))
    );

    // A server that hangs up on everyone.
    let broken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", broken.local_addr().unwrap());
    std::thread::spawn(move || broken.incoming().for_each(drop));
    generate(folder.path(), &address, "org/other").fails(1, &["cannot be reached", "network"]);
}
