use std::{
    io::{self, BufWriter, IsTerminal, Write},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{CommandFactory, error::ErrorKind};
use hotset::{Finish, Generate, Grammar, Model, Sampling, Stream};
use serde_json::json;

use crate::{
    input::{Text, TextArgs},
    load::ModelArgs,
    output::note,
    waiting,
};

const USUAL_TOKENS: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// The most new tokens [default: 256; in a chat or under a schema, the whole context]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 is greedy [default: the checkpoint's, or else 0]
    #[arg(short, long, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Makes sampling repeatable [default: random]
    #[arg(short, long)]
    seed: Option<u64>,
    /// Sample from this many of the best tokens; 0 keeps all [default: the checkpoint's, or else 50]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the best tokens whose probabilities add up to this
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample from the tokens at least this fraction as likely as the best
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, discourage tokens that have already appeared
    #[arg(long, value_name = "FACTOR")]
    repeat_penalty: Option<f32>,
    /// End before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Carry on past end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Allow only JSON that fits the schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// Allow only text that matches this regular expression
    #[arg(long, value_name = "PATTERN", conflicts_with = "schema", allow_hyphen_values = true)]
    regex: Option<String>,
    /// With --json, give each token's log-probability and this many alternatives
    #[arg(long, value_name = "N")]
    logprobs: Option<usize>,
    /// Guess tokens with a smaller model of the same family; the output is unchanged
    #[arg(long, value_name = "MODEL", conflicts_with = "no_speculate")]
    draft: Option<PathBuf>,
    /// Do not guess tokens from earlier text
    #[arg(long)]
    no_speculate: bool,
}

/// A model, and all else that the sampling options name.
pub struct Session {
    pub model: Model,
    draft: Option<Model>,
    grammar: Option<Grammar>,
    args: SamplingArgs,
}

impl SamplingArgs {
    /// Loads the model and any draft, unless a setting is out of range, which is a usage error.
    pub fn open(self, args: &ModelArgs, has_prompt: bool) -> Result<Session> {
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(0.0),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repeat_penalty: self.repeat_penalty.unwrap_or(1.0),
            ..Sampling::default()
        };
        if let Err(error) = sampling.check() {
            crate::Cli::command().error(ErrorKind::ValueValidation, error).exit();
        }
        let schema = self.schema.as_ref().map(|path| Text::file(path)?.whole()).transpose()?;
        let grammar = schema
            .map(|text| Grammar::JsonSchema(text.into()))
            .or(self.regex.as_deref().map(|text| Grammar::Regex(text.into())));
        // A draft's budget is what the loaded model leaves.
        let options = args.options().lazy(has_prompt && self.draft.is_none());
        let model = args.open(options.full_head(self.logprobs.is_some()))?;
        let draft = self.draft.as_ref().map(|name| args.open_draft(name, &model)).transpose()?;
        Ok(Session { model, draft, grammar, args: self })
    }
}

impl Session {
    pub fn apply(&self, generate: Generate) -> Generate {
        let args = &self.args;
        let generate = generate
            .max_tokens(args.max_tokens)
            .temperature(args.temperature)
            .seed(args.seed)
            .top_k(args.top_k)
            .top_p(args.top_p)
            .min_p(args.min_p)
            .repeat_penalty(args.repeat_penalty)
            .ignore_eos(args.ignore_eos)
            .logprobs(args.logprobs)
            .grammar(self.grammar.clone())
            .speculate(!args.no_speculate);
        args.stop.iter().fold(self.draft.iter().fold(generate, Generate::draft), Generate::stop)
    }
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let prompt = args.text.read()?.unwrap_or_default();
    let session = args.sampling.open(&args.model, true)?;
    let usual_tokens =
        (!matches!(session.grammar, Some(Grammar::JsonSchema(_)))).then_some(USUAL_TOKENS);
    let mut stream =
        session.apply(session.model.generate(&prompt).max_tokens(usual_tokens)).start()?;
    if !json && io::stdout().is_terminal() {
        write!(io::stdout(), "{prompt}")?;
    }
    show_stream(&session.model, &mut stream, json)?;
    // Freeing the weights and joining the workers would only delay the exit.
    std::mem::forget((stream, session));
    Ok(())
}

/// Prints `stream` as it comes, then its speed, and returns its text.
pub fn show_stream(model: &Model, stream: &mut Stream, json: bool) -> Result<String> {
    // Smooth to the eye. A write for each token would take a tenth of a small model's time.
    const FLUSH_EVERY: Duration = Duration::from_millis(10);
    let (mut out, mut text) = (BufWriter::new(io::stdout().lock()), String::new());
    let (start, mut marks, mut flushed) = (Instant::now(), Vec::new(), None::<Instant>);
    let mut next = waiting::with_progress(model, || stream.next_piece())?;
    while let Some(piece) = next {
        text.push_str(piece);
        if !json {
            out.write_all(piece.as_bytes())?;
            if flushed.is_none_or(|flushed| flushed.elapsed() >= FLUSH_EVERY) {
                out.flush()?;
                flushed = Some(Instant::now());
            }
        }
        marks.extend((marks.len() < 2).then(|| (start.elapsed(), stream.tokens().len())));
        next = stream.next_piece()?;
    }
    let (elapsed, tokens, prompt_tokens) =
        (start.elapsed(), stream.tokens(), stream.prompt_tokens());
    let to_first = marks.first().map_or(elapsed, |mark| mark.0);
    // Weights are packed between the first two pieces, which belongs to loading.
    // Guessed and forced tokens come in runs, so a few say nothing of the rate.
    let steady = marks.get(1).filter(|(_, before)| tokens.len() >= before + 12);
    let rate = steady
        .map(|&(since, before)| (tokens.len() - before) as f64 / (elapsed - since).as_secs_f64());
    let (guessed, right) = stream.guesses();

    if json {
        let reason = stream.finish().map(Finish::name);
        let mut result = json!({
            "text": text, "tokens": tokens, "prompt_tokens": prompt_tokens, "finish_reason": reason,
            "first_token_ms": to_first.as_secs_f64() * 1e3, "decode_tok_s": rate,
            "guessed_tokens": guessed, "accepted_tokens": right,
        });
        if !stream.logprobs().is_empty() {
            (result["logprobs"], result["alternatives"]) =
                (json!(stream.logprobs()), json!(stream.alternatives()));
        }
        write!(out, "{result}")?;
    }
    writeln!(out)?;
    out.flush()?;

    let mut summary = format!(
        "{prompt_tokens} prompt tokens, first token in {to_first:.1?}; {} new tokens",
        tokens.len()
    );
    summary
        .extend(rate.map(|rate| format!(" at {rate:.*} tok/s", if rate < 20.0 { 2 } else { 0 })));
    summary.extend((guessed > 0).then(|| format!(", {right} of {guessed} guesses right")));
    if stream.finish() == Some(Finish::Length) {
        let context = model.info().plan.context;
        summary += &match prompt_tokens + tokens.len() > context {
            true => format!("; the context of {context} is full"),
            false => "; ended by -n".to_owned(),
        };
    }
    note!("{summary}");
    Ok(text)
}
