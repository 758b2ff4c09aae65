//! A toy model, trained for a few seconds.

use std::{fs, path::Path};

use hotset_format::{Precision, Source};
use hotset_runtime::Reference;
use hotset_train::{Settings, Trainer};
use tempfile::TempDir;

fn corpus() -> TempDir {
    let (folder, words) =
        (TempDir::new().unwrap(), ["cat", "dog", "héron", "owl", "fox", "eel", "ant"]);
    for file in 0..3 {
        let line = |at: usize| {
            format!("The {} saw the {} on day {at}.\n", words[at % 7], words[at * at % 7])
        };
        fs::write(
            folder.path().join(format!("{file}.txt")),
            (file * 900..).take(900).map(line).collect::<String>(),
        )
        .unwrap();
    }
    folder
}

fn trainer(corpus: &Path, name: &str, steps: usize, resume: bool) -> hotset_train::Result<Trainer> {
    let mut settings = Settings::new(300_000);
    (settings.steps, settings.resume) = (Some(steps), resume);
    Trainer::new(corpus, &corpus.join(name), &settings)
}

#[test]
fn the_loss_falls_and_the_export_has_the_trainers_logits() {
    let folder = corpus();
    let mut trainer = trainer(folder.path(), "toy.gguf", 12, false).unwrap();
    while trainer.step().unwrap() {}
    let (summary, first) = (trainer.finish().unwrap(), trainer.curve()[0]);
    assert!(summary.loss < f64::from(first.validation) - 0.5, "{summary:?} after {first:?}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 4);

    let tokens: Vec<u32> = (0..300).map(|at| at * at % 311).collect();
    let mut expected = trainer.logits(&tokens).unwrap().into_iter();
    let checkpoint = &Source::open(folder.path().join("toy.gguf")).unwrap().checkpoint().unwrap();
    Reference { checkpoint, precision: Precision::default() }.logits(&tokens, |found| {
        assert!(
            found
                .iter()
                .zip(expected.next().unwrap())
                .all(|(found, expected)| (found - expected).abs() < 1e-3)
        );
    });
    assert!(expected.next().is_none());
}

#[test]
fn a_resumed_run_writes_the_same_file() {
    let folder = corpus();
    let run = |name: &str, resume| {
        let mut trainer = trainer(folder.path(), name, 3, resume).unwrap();
        assert_eq!(trainer.progress().0, usize::from(resume));
        while trainer.step().unwrap() {}
        trainer.finish().unwrap();
        fs::read(folder.path().join(name)).unwrap()
    };
    trainer(folder.path(), "killed.gguf", 3, false).unwrap().step().unwrap();
    for (steps, resume, advice) in [(3, false, "add --resume"), (4, true, "give the same ones")] {
        assert!(
            trainer(folder.path(), "killed.gguf", steps, resume)
                .is_err_and(|error| error.to_string().contains(advice))
        );
    }
    assert!(run("killed.gguf", true) == run("whole.gguf", false));
}

#[test]
fn too_little_text_is_refused() {
    let folder = TempDir::new().unwrap();
    for text in ["", "A few words.", &"The same line again.\n".repeat(9000)] {
        fs::write(folder.path().join("a.txt"), text).unwrap();
        assert!(
            trainer(folder.path(), "toy.gguf", 1, false)
                .is_err_and(|error| error.to_string().contains("training needs at least"))
        );
    }
}
