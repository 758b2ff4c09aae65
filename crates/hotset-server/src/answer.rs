//! Running a request's generations, and sending them whole or as events.

use std::{convert::Infallible, future::poll_fn, sync::Arc};

use axum::{
    Json,
    response::{IntoResponse, Response, Sse, sse::Event},
};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared, try_join_all},
    stream::{self, select_all},
};
use hotset::{Completion, Ending, Finish, Generate, Score, Stream, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    App,
    error::{Refusal, Result},
    parameters::Parameters,
};

/// Bounds the memory of an answer with log-probabilities.
const MOST_LISTED: usize = 1 << 19;
/// What an answer with no `max_tokens` counts as, for that.
const USUAL_ANSWER: usize = 2048;

/// How an endpoint writes its answers.
pub(crate) struct Dialect {
    pub id_prefix: &'static str,
    /// The `object` of a whole answer, and of an event.
    pub objects: [&'static str; 2],
    /// A choice, but for its index and its finish. The flag says whether it is for an event.
    pub choice: fn(&Tokenizer, &Part, bool) -> Value,
}

/// What a request asks for.
pub(crate) struct Order {
    dialect: &'static Dialect,
    /// Each with its text, if that is to be echoed.
    prompts: Vec<(Generate, Option<String>)>,
    choices: usize,
    max_tokens: Option<usize>,
    alternatives: Option<usize>,
    seed: Option<u64>,
    streams: bool,
    streams_usage: bool,
}

/// A choice, or a run of one.
#[derive(Default)]
pub(crate) struct Part {
    pub text: String,
    /// Present if log-probabilities were asked for.
    pub tokens: Option<Vec<Token>>,
    /// The characters of the choice before this, if any part came before.
    pub offset: Option<usize>,
    finish: Option<Finish>,
    generated: usize,
}

pub(crate) struct Token {
    pub id: u32,
    /// Absent for the first of an echoed prompt.
    pub logprob: Option<f32>,
    pub alternatives: Vec<(u32, f32)>,
}

/// A token's text. Special tokens have their names, and parts of characters their bytes.
pub(crate) fn token_text(tokenizer: &Tokenizer, id: u32) -> String {
    match String::from_utf8(tokenizer.token_bytes(id)) {
        Ok(text) if text.is_empty() => tokenizer.token_name(id).unwrap_or_default().to_owned(),
        Ok(text) => text,
        Err(error) => format!("bytes:{}", error.as_bytes().escape_ascii()),
    }
}

fn listed<'a>(
    ids: &'a [u32],
    logprobs: &'a [f32],
    alternatives: &'a [Vec<(u32, f32)>],
    skip: usize,
) -> impl Iterator<Item = Token> + 'a {
    let token = |(at, (&id, &logprob))| Token {
        id,
        logprob: Some(logprob),
        alternatives: alternatives.get::<usize>(at).cloned().unwrap_or_default(),
    };
    ids.iter().zip(logprobs).enumerate().skip(skip).map(token)
}

impl Order {
    /// Takes the parameters that both endpoints share.
    pub fn new(
        app: &App,
        parameters: &mut Parameters,
        dialect: &'static Dialect,
        prompts: impl ExactSizeIterator<Item = Result<(Generate, Option<String>)>>,
        (max_tokens, alternatives): (Option<usize>, Option<usize>),
    ) -> Result<Self> {
        #[derive(Deserialize)]
        struct StreamOptions {
            include_usage: Option<bool>,
        }
        let (sampling, choices) =
            (parameters.take_sampling()?, parameters.take_count("n", 1..=128)?.unwrap_or(1));
        let (sequences, most) = (choices * prompts.len(), app.config.max_queue);
        if sequences > usize::from(most) {
            return Err(Refusal::too_large(format!(
                "{sequences} sequences are more than the queue's {most}; send fewer at once"
            )));
        }
        let set_up = |(generate, echo): (Generate, _)| {
            (sampling(generate).max_tokens(max_tokens).logprobs(alternatives), echo)
        };
        Ok(Self {
            prompts: prompts.map(|prompt| prompt.map(set_up)).collect::<Result<_>>()?,
            seed: parameters.take::<i128>("seed")?.map(|seed| seed as u64),
            streams: parameters.take("stream")?.unwrap_or(false),
            streams_usage: parameters
                .take::<StreamOptions>("stream_options")?
                .and_then(|options| options.include_usage)
                .unwrap_or(false),
            dialect,
            choices,
            max_tokens,
            alternatives,
        })
    }

    pub fn sequences(&self) -> usize {
        self.choices * self.prompts.len()
    }
}

/// A prompt that is echoed, with its score if log-probabilities were asked for.
type Echo = (String, Option<Shared<BoxFuture<'static, Result<Score>>>>);

struct Choice {
    stream: Stream,
    echo: Option<Echo>,
    lists_tokens: bool,
    /// Harnesses count on an echo to list every token that was chosen.
    lists_ending: bool,
    offset: Option<usize>,
}

impl Choice {
    /// An empty part, or at first the echo.
    async fn begin_part(&mut self) -> Result<Part> {
        let (text, score) = self.echo.take().unwrap_or_default();
        let mut tokens = Vec::new();
        if let Some(score) = score {
            let Score { tokens: ids, logprobs, alternatives, .. } = score.await?;
            tokens.push(Token { id: ids[0], logprob: None, alternatives: Vec::new() });
            tokens.extend(listed(&ids[1..], &logprobs, &alternatives, 0));
        }
        Ok(Part {
            text,
            tokens: self.lists_tokens.then_some(tokens),
            offset: self.offset,
            ..Part::default()
        })
    }

    async fn whole(mut self) -> Result<Part> {
        let mut part = self.begin_part().await?;
        let Completion { text, tokens, logprobs, alternatives, finish, ending, .. } =
            self.stream.completed().await?;
        part.add(
            &text,
            listed(&tokens, &logprobs, &alternatives, 0),
            ending.filter(|_| self.lists_ending),
        );
        Ok(Part { finish: Some(finish), generated: tokens.len(), ..part })
    }

    async fn next_part(&mut self) -> Result<Part> {
        let (mut part, stream) = (self.begin_part().await?, &mut self.stream);
        let sent = stream.tokens().len();
        let text = poll_fn(|context| stream.poll_piece(context)).await?.unwrap_or_default();
        let tokens = listed(stream.tokens(), stream.logprobs(), stream.alternatives(), sent);
        part.add(&text, tokens, stream.ending().filter(|_| self.lists_ending));
        self.offset = Some(self.offset.unwrap_or(0) + part.text.chars().count());
        Ok(Part { finish: stream.finish(), generated: stream.tokens().len() - sent, ..part })
    }

    /// The finish has an event of its own, which is where clients look for it.
    fn parts(self) -> impl stream::Stream<Item = Result<Part>> {
        let next = async |choice: Option<Self>| {
            let mut choice = choice?;
            let parts = match choice.next_part().await {
                Ok(part) if part.finish.is_none() => return Some((vec![Ok(part)], Some(choice))),
                Ok(part) => {
                    let last =
                        Part { finish: part.finish, offset: choice.offset, ..Part::default() };
                    vec![Ok(Part { finish: None, ..part }), Ok(last)]
                }
                Err(refusal) => vec![Err(refusal)],
            };
            Some((parts, None))
        };
        stream::unfold(Some(self), next).flat_map(stream::iter)
    }
}

impl Part {
    fn add(&mut self, text: &str, tokens: impl Iterator<Item = Token>, ending: Option<Ending>) {
        let ending = ending.map(|ending| Token {
            id: ending.token,
            logprob: Some(ending.logprob),
            alternatives: ending.alternatives,
        });
        self.text.push_str(text);
        if let Some(all) = &mut self.tokens {
            all.extend(tokens.chain(ending));
        }
    }
}

/// Writes one answer, and holds its places in the queue.
struct Writer {
    app: Arc<App>,
    dialect: &'static Dialect,
    head: Value,
    streams: bool,
    prompt_tokens: usize,
    generated: usize,
    _places: OwnedSemaphorePermit,
}

impl Writer {
    fn choice(&mut self, index: usize, part: &Part) -> Result<Value> {
        self.generated += part.generated;
        self.app.metrics.generated_tokens.inc_by(part.generated as u64);
        let mut choice = (self.dialect.choice)(self.app.model.tokenizer()?, part, self.streams);
        (choice["index"], choice["finish_reason"]) =
            (json!(index), json!(part.finish.map(Finish::name)));
        Ok(choice)
    }

    fn body(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let (mut body, prompt, generated) = (self.head.clone(), self.prompt_tokens, self.generated);
        body["choices"] = choices.into();
        if with_usage {
            body["usage"] = json!({"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated});
        }
        body
    }
}

/// A request whose generations are queued. Dropping it cancels them.
pub(crate) struct Answer {
    choices: Vec<Choice>,
    writer: Writer,
    streams_usage: bool,
}

impl Answer {
    pub fn start(app: Arc<App>, order: Order, places: OwnedSemaphorePermit) -> Result<Self> {
        let Order { dialect, max_tokens, alternatives, seed, streams, streams_usage, .. } = order;
        let (model, mut choices, mut prompt_tokens, mut listed) = (&app.model, Vec::new(), 0, 0);
        for (mut generate, echo) in order.prompts {
            let (tokens, context) = (generate.prompt_tokens()?, model.info().plan.context);
            let longest = tokens.len().saturating_add(max_tokens.unwrap_or(context)).min(context);
            if tokens.len() <= context && !model.fits_kv_memory(longest) {
                let remedy = "shorten the prompt or set a lower `max_tokens`";
                return Err(Refusal::too_large(format!(
                    "{longest} tokens need more than this server's KV memory; {remedy}"
                )));
            }
            let new = max_tokens.unwrap_or(USUAL_ANSWER).min(context);
            listed += alternatives.map_or(0, |count| {
                (count + 1)
                    * order.choices
                    * (new + echo.as_ref().map_or(0, |_| tokens.len().min(context)))
            });
            if listed > MOST_LISTED {
                return Err(Refusal::too_large(format!(
                    "the answer would list over {MOST_LISTED} log-probabilities; ask for fewer at once"
                )));
            }
            prompt_tokens += tokens.len();
            let scoring = echo
                .as_ref()
                .and(alternatives)
                .map(|count| model.start_score(tokens, count))
                .transpose()?;
            let score =
                scoring.map(|scoring| async { Ok(scoring.completed().await?) }.boxed().shared());
            for index in 0..order.choices as u64 {
                choices.push(Choice {
                    stream: generate
                        .clone()
                        .seed(seed.map(|seed| seed.wrapping_add(index)))
                        .start()?,
                    echo: echo.clone().map(|text| (text, score.clone())),
                    lists_tokens: alternatives.is_some(),
                    lists_ending: echo.is_some(),
                    offset: None,
                });
            }
        }
        app.metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        let head = json!({
            "id": format!("{}-{:016x}", dialect.id_prefix, getrandom::u64().unwrap_or_default()),
            "object": dialect.objects[usize::from(streams)], "created": crate::now(), "model": app.config.name,
        });
        let writer =
            Writer { app, dialect, head, streams, prompt_tokens, generated: 0, _places: places };
        Ok(Self { choices, writer, streams_usage })
    }

    pub async fn respond(self) -> Result<Response> {
        let Self { choices, mut writer, streams_usage } = self;
        if !writer.streams {
            let parts = try_join_all(choices.into_iter().map(Choice::whole)).await?;
            let choices = parts
                .iter()
                .enumerate()
                .map(|(index, part)| writer.choice(index, part))
                .collect::<Result<_>>()?;
            return Ok(Json(writer.body(choices, true)).into_response());
        }
        let numbered = |(index, choice): (usize, Choice)| {
            choice.parts().map(move |part| Some((index, part))).boxed()
        };
        let parts =
            select_all(choices.into_iter().enumerate().map(numbered)).chain(stream::iter([None]));
        let events = parts.flat_map(move |part| {
            let data = match part {
                Some((index, part)) => {
                    let choice = part.and_then(|part| writer.choice(index, &part));
                    vec![
                        choice
                            .map_or_else(
                                |refusal| refusal.body(),
                                |choice| writer.body(vec![choice], false),
                            )
                            .to_string(),
                    ]
                }
                None => streams_usage
                    .then(|| writer.body(Vec::new(), true).to_string())
                    .into_iter()
                    .chain(["[DONE]".into()])
                    .collect(),
            };
            stream::iter(data).map(|data| Ok::<_, Infallible>(Event::default().data(data)))
        });
        Ok(Sse::new(events).into_response())
    }
}
