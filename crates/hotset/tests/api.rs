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
    assert_eq!(model.decode(&whole.tokens).unwrap(), whole.text);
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
        Generate::complete_all(prompts.iter().map(|prompt| story(&model, prompt)))
            .map(Result::unwrap)
            .collect::<Vec<_>>(),
        alone
    );
    std::thread::scope(|scope| {
        for (prompt, expected) in prompts.iter().zip(&alone).take(8) {
            let model = model.clone();
            scope.spawn(move || assert_eq!(story(&model, prompt).complete().unwrap(), *expected));
        }
    });
    let scores: Vec<_> = prompts.iter().map(|prompt| model.score(prompt).unwrap()).collect();
    assert_eq!(model.score_all(&prompts).map(Result::unwrap).collect::<Vec<_>>(), scores);
}

#[test]
fn a_sequence_can_be_fed_forked_and_rewound() {
    let model = open(|_| ());
    let mut sequence = model.sequence().unwrap();
    sequence.feed(&[1, 300, 301]).unwrap();
    let (before, mut fork) = (sequence.logits().unwrap(), sequence.fork().unwrap());
    sequence.feed(&[400, 401]).unwrap();
    assert!(sequence.logits().unwrap() != before && fork.logits().unwrap() == before);
    assert!(sequence.feed(&[5, 2500]).is_err() && sequence.tokens().len() == 5);
    sequence.rewind(3);
    assert_eq!(sequence.logits().unwrap(), before);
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

#[test]
fn a_batch_reports_each_failure_in_its_place() {
    let model = open(|_| ());
    let texts = ["one", &"long ".repeat(300), "two"].map(String::from);
    let scored: Vec<_> =
        model.score_all(&texts).map(|score| score.map_err(|error| error.is_too_long())).collect();
    assert_eq!(
        scored,
        [Ok(model.score("one").unwrap()), Err(true), Ok(model.score("two").unwrap())]
    );
}

#[test]
fn labels_are_ranked_by_the_score_of_what_they_add() {
    let model = open(|_| ());
    let (prompt, labels) = ("to be or not ".repeat(6) + "to", [" be", " go on", " a"]);
    let ranked = model.choose(&prompt, &labels).unwrap();
    for choice in &ranked {
        let whole = model.score(format!("{prompt}{}", labels[choice.index])).unwrap();
        assert!(
            (whole.logprob() - model.score(&prompt).unwrap().logprob() - choice.logprob).abs()
                < 1e-9
        );
    }
    assert!(ranked.is_sorted_by(|a, b| a.logprob >= b.logprob));
    assert!((ranked.iter().map(|choice| choice.probability).sum::<f64>() - 1.0).abs() < 1e-9);
    let spaced = model.choose(prompt + " ", &labels.map(str::trim_start)).unwrap();
    assert!(
        spaced.iter().map(|choice| choice.logprob).eq(ranked.iter().map(|choice| choice.logprob))
    );
    assert!(model.choose("a", &[""]).is_err() && model.choose("a", &[""; 0]).is_err());
}

#[test]
fn a_cancelled_call_fails_and_frees_its_place() {
    let model = open(|_| ());
    let cancelled = model.cancel_when(|| true);
    assert!(story(&cancelled, "once").complete().unwrap_err().is_cancelled());
    assert!(cancelled.score("once upon").unwrap_err().is_cancelled());
    let mut sequence = cancelled.sequence().unwrap();
    assert!(sequence.feed(&[1, 2, 3]).unwrap_err().is_cancelled() && sequence.tokens().is_empty());

    let mut stream = story(&model, "once").start().unwrap();
    stream.next().unwrap().unwrap();
    assert_eq!(model.activity().running, 1);
    drop(stream);
    assert_eq!(model.activity().running, 0);
}

#[test]
fn models_in_one_process_take_turns_on_the_cores() {
    let models = [open(|_| ()), open(|_| ()), open(|_| ())];
    let expected = story(&models[0], "once").complete().unwrap();
    let run =
        |model| (0..5).for_each(|_| assert_eq!(story(model, "once").complete().unwrap(), expected));
    std::thread::scope(|scope| {
        models.iter().chain(&models).for_each(|model| drop(scope.spawn(|| run(model))))
    });
}

#[cfg(feature = "grammar")]
#[test]
fn a_grammar_is_kept_even_by_a_random_model() {
    use hotset::Grammar::{JsonSchema, Regex};
    let model = open(|_| ());
    let schema = r#"{"type": "object", "required": ["the name", "age"], "additionalProperties": false,
        "properties": {"the name": {"enum": ["né 🦀", "<s>"]}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}}"#;
    for (seed, top_k) in (0..12).zip([1, 50, 0].into_iter().cycle()) {
        let generate = model.generate("").temperature(1.5).top_k(top_k).seed(seed);
        let json = generate.clone().grammar(JsonSchema(schema.into()));
        let (forced, masked) =
            (json.clone().complete().unwrap(), json.clone().logprobs(0).complete().unwrap());
        let value: serde_json::Value = serde_json::from_str(&forced.text).unwrap();
        assert!(
            value["age"].as_u64().unwrap() < 100
                && ["né 🦀", "<s>"].contains(&value["the name"].as_str().unwrap())
        );
        assert!(
            forced.finish == Finish::Stop
                && masked.tokens == forced.tokens
                && masked.logprobs.len() == forced.tokens.len()
        );
        let cut = json.max_tokens(2).complete().unwrap();
        assert_eq!((&cut.tokens[..], cut.finish), (&forced.tokens[..2], Finish::Length));

        let text = generate.grammar(Regex(" [a-c]{3}-[0-9]{1,4}".into())).complete().unwrap().text;
        assert!(text.starts_with(' ') && text[5..].parse::<u16>().is_ok(), "{text:?}");
    }
    let links: String =
        (0..20_000).map(|at| format!(r##""d{at}":{{"$ref":"#/$defs/d{}"}},"##, at + 1)).collect();
    let chain =
        format!(r##"{{"$ref":"#/$defs/d0","$defs":{{{links}"d20000":{{"type":"null"}}}}}}"##);
    assert_eq!(
        model.generate("a").grammar(JsonSchema(chain.into())).complete().unwrap().text,
        "null"
    );
    for bad in
        [JsonSchema("{".into()), JsonSchema(r#"{"type": "colour"}"#.into()), Regex("(".into())]
    {
        assert!(model.generate("a").grammar(bad).start().is_err_and(|error| error.is_bad_input()));
    }
}

#[test]
fn a_callers_panic_ends_only_its_own_stream() {
    let model = open(|_| ());
    let mut stream = story(&model, "once").start().unwrap();
    let first = stream.next().unwrap().unwrap();
    let failing = story(&model, "twice").start().unwrap();
    assert!(
        std::thread::spawn(move || panic!("holding {} tokens", failing.tokens().len()))
            .join()
            .is_err()
    );
    assert_eq!(
        first + &stream.complete().unwrap().text,
        story(&model, "once").complete().unwrap().text
    );
}

#[test]
fn two_models_can_draft_for_each_other_at_once() {
    let [a, b] = [open(|_| ()), open(|_| ())];
    let expected = story(&a, "once").complete().unwrap();
    let run = |model, draft| {
        (0..10).for_each(|_| {
            assert_eq!(story(model, "once").draft(draft).complete().unwrap(), expected)
        })
    };
    std::thread::scope(|scope| drop([scope.spawn(|| run(&a, &b)), scope.spawn(|| run(&b, &a))]));
}
