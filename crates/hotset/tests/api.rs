//! The library as a program uses it.

use hotset::{Finish, Generate, Model, Options};
use hotset_format::{Checkpoint, Precision, TextSpec, export};

fn open(edit: impl Fn(&mut TextSpec)) -> Model {
    let config = r#"{"model_type": "llama", "vocab_size": 2500, "hidden_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "max_position_embeddings": 200}"#;
    let (checkpoint, folder) =
        (Checkpoint::synthetic(config, 3).unwrap(), tempfile::tempdir().unwrap());
    let mut text = checkpoint.synthetic_text();
    edit(&mut text);
    export(&checkpoint, &text, Precision::default(), &folder.path().join("a.gguf")).unwrap();
    Options::new().threads(2).open(folder.path().join("a.gguf")).unwrap()
}

fn story(model: &Model, prompt: &str) -> Generate {
    model.generate(prompt).max_tokens(40).temperature(0.8).seed(1)
}

#[test]
fn a_stream_adds_up_to_the_completion_and_to_its_decoded_tokens() {
    let model = open(|_| ());
    let whole = story(&model, "once upon").complete().unwrap();
    let pieces: Vec<String> =
        story(&model, "once upon").start().unwrap().map(Result::unwrap).collect();
    assert!(pieces.len() > 20 && pieces.concat() == whole.text && whole.finish == Finish::Length);
    let all = [model.encode("once upon").unwrap(), whole.tokens].concat();
    assert_eq!(model.decode(&all).unwrap(), format!("once upon{}", whole.text));

    let stop = pieces[9..12].concat();
    let stopped = story(&model, "once upon").stop(&stop).complete().unwrap();
    assert_eq!(
        (stopped.text.as_str(), stopped.finish),
        (whole.text.split(&stop).next().unwrap(), Finish::Stop)
    );
}

#[test]
fn threads_and_batches_get_the_answers_that_they_get_alone() {
    let (model, prompts) =
        (open(|_| ()), (0..40).map(|count| "to be ".repeat(count)).collect::<Vec<_>>());
    let alone: Vec<_> =
        prompts.iter().map(|prompt| story(&model, prompt).complete().unwrap()).collect();
    assert_eq!(
        Generate::complete_all(prompts.iter().map(|prompt| story(&model, prompt))).unwrap(),
        alone
    );
    std::thread::scope(|scope| {
        for (prompt, expected) in prompts.iter().zip(&alone).take(8) {
            let model = model.clone();
            scope.spawn(move || assert_eq!(story(&model, prompt).complete().unwrap(), *expected));
        }
    });
    let scores: Vec<_> = prompts.iter().map(|prompt| model.score(prompt).unwrap()).collect();
    assert_eq!(model.score_all(&prompts).unwrap(), scores);
}

#[test]
fn a_sequence_can_be_fed_forked_rewound_and_reused() {
    let model = open(|_| ());
    let mut sequence = model.sequence().unwrap();
    sequence.feed(&[1, 300, 301]).unwrap();
    let (before, mut fork) = (sequence.logits().unwrap(), sequence.fork().unwrap());
    sequence.feed(&[400, 401]).unwrap();
    assert!(sequence.logits().unwrap() != before && fork.logits().unwrap() == before);
    assert!(sequence.feed(&[5, 2500]).is_err() && sequence.tokens().len() == 5);
    sequence.rewind(3);
    assert_eq!(sequence.logits().unwrap(), before);

    let mut stream = story(&model, "once").start().unwrap();
    stream.nth(5).unwrap().unwrap();
    let reused = story(&model, "once more").reuse(stream.into_sequence()).complete().unwrap();
    assert_eq!(reused, story(&model, "once more").complete().unwrap());
    assert!(story(&open(|_| ()), "once").reuse(sequence).start().is_err());
}

#[test]
fn an_empty_prompt_starts_from_bos_or_is_an_error() {
    let bare = |start| open(move |text| (text.tokenizer, text.start_token) = (None, start));
    let run = |model: Model, prompt: Vec<u32>| model.generate(prompt).max_tokens(5).complete();
    assert_eq!(run(bare(Some(1)), vec![]).unwrap(), run(bare(None), vec![1]).unwrap());
    assert!(run(bare(None), vec![]).unwrap_err().to_string().contains("no BOS token"));
}

#[test]
fn the_generation_config_sets_the_sampling_and_every_end_token() {
    let sampled = story(&open(|_| ()), "once").complete().unwrap().tokens;
    for position in 0..5 {
        let model = open(|text| {
            text.sampling.temperature = Some(0.8);
            text.end_tokens = vec![2, 3, 4, 5];
            text.end_tokens.insert(position, sampled[7]);
        });
        let ended = model.generate("once").seed(1).complete().unwrap();
        assert_eq!(
            (&ended.tokens[..], ended.finish),
            (sampled.split(|token| *token == sampled[7]).next().unwrap(), Finish::Stop)
        );
    }
}
