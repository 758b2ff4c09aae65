//! Setting up a generation.

use std::sync::Arc;

use hotset_runtime::{Hooks, Settings, Speculation, Task};
use hotset_tokenizer::TextStream;

use crate::{Completion, Error, Message, Model, Result, Stream, batch::in_order};

/// What a model continues or scores.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// Text, with any BOS that the tokenizer adds.
    Text(String),
    /// Ids, exactly as given.
    Tokens(Vec<u32>),
    /// A conversation, through the chat template.
    Chat(Vec<Message>),
}

macro_rules! prompt_from {
    ($variant:ident: $($source:ty),*) => {$(
        impl From<$source> for Prompt {
            fn from(prompt: $source) -> Self {
                Self::$variant(prompt.into())
            }
        }
    )*};
}
prompt_from!(Text: &str, &String, String);
prompt_from!(Tokens: &[u32], Vec<u32>);
prompt_from!(Chat: &[Message], Vec<Message>);

impl Prompt {
    /// Its ids under the tokenizer of `model`.
    pub fn tokens(self, model: &Model) -> Result<Vec<u32>> {
        match self {
            Self::Text(text) => model.encode(&text),
            Self::Tokens(tokens) => Ok(tokens),
            Self::Chat(messages) => Ok(model.tokenizer()?.encode_chat(&messages)?),
        }
    }

    /// Its ids where there is something to predict from: if it has none, the model's BOS.
    pub fn start(self, model: &Model) -> Result<Vec<u32>> {
        let (tokens, start) = (self.tokens(model)?, model.loaded.start_token);
        let no_start =
            || Error::invalid("the prompt is empty, and this model has no BOS token to start from");
        if tokens.is_empty() { Ok(vec![start.ok_or_else(no_start)?]) } else { Ok(tokens) }
    }
}

/// A generation that has not started. Sampling follows the checkpoint's generation config, and is
/// otherwise greedy. A setter that is given `None` changes nothing.
#[derive(Clone)]
#[must_use]
pub struct Generate {
    model: Model,
    prompt: Prompt,
    settings: Settings,
    seed: Option<u64>,
    stops: Vec<String>,
    ignore_end: bool,
    draft: Option<Model>,
    is_answer: bool,
    #[cfg(feature = "grammar")]
    grammar: Option<crate::Grammar>,
}

macro_rules! sampling_setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: impl Into<Option<$type>>) -> Self {
            self.settings.sampling.$name = $name.into().unwrap_or(self.settings.sampling.$name);
            self
        }
    )*};
}

impl Generate {
    pub(crate) fn new(model: &Model, prompt: Prompt) -> Self {
        let settings = Settings { sampling: model.loaded.sampling, ..Settings::default() };
        let (model, stops, is_answer) =
            (model.clone(), Vec::new(), matches!(prompt, Prompt::Chat(_)));
        Self {
            model,
            prompt,
            settings,
            seed: None,
            stops,
            ignore_end: false,
            draft: None,
            is_answer,
            #[cfg(feature = "grammar")]
            grammar: None,
        }
    }

    sampling_setters! {
        /// Divides the logits. Zero is greedy.
        temperature: f32;
        /// Samples from this many of the best tokens: 50 unless the checkpoint says. Zero keeps all.
        top_k: usize;
        /// Samples from the fewest best tokens whose probabilities add up to this.
        top_p: f32;
        /// Samples from the tokens at least this fraction as likely as the best.
        min_p: f32;
        /// Above one, makes tokens that are already in the sequence less likely.
        repeat_penalty: f32;
    }

    /// Makes sampling repeatable. Without it, each generation draws a seed from the system.
    pub fn seed(mut self, seed: impl Into<Option<u64>>) -> Self {
        self.seed = seed.into().or(self.seed);
        self
    }

    /// Ends after this many tokens. Without it, only an end token or the context ends it.
    pub fn max_tokens(mut self, count: impl Into<Option<usize>>) -> Self {
        self.settings.max_tokens = count.into().or(self.settings.max_tokens);
        self
    }

    /// Ends before `text`, should it appear. There may be several.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Carries on past end tokens.
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.ignore_end = ignore;
        self
    }

    /// Whether to guess tokens ahead and check them in one pass. It is on by default, and changes
    /// only the speed.
    pub fn speculate(mut self, speculate: bool) -> Self {
        self.settings.speculation = if speculate { Speculation::Lookup } else { Speculation::Off };
        self
    }

    /// Also takes guesses from a smaller model with the same tokenizer.
    pub fn draft(mut self, draft: &Model) -> Self {
        self.draft = Some(draft.clone());
        self
    }

    /// Reports each new token's log-probability, and this many of the likeliest tokens in its
    /// place. They are the model's own, before any temperature, penalty or constraint.
    pub fn logprobs(mut self, alternatives: impl Into<Option<usize>>) -> Self {
        self.settings.logprobs = alternatives.into().or(self.settings.logprobs);
        self
    }

    /// Allows only output of this form. Text that the form dictates is fed in one pass. If the
    /// generation ends by [`crate::Finish::Length`], its output is only the start of such a text.
    #[cfg(feature = "grammar")]
    pub fn grammar(mut self, grammar: impl Into<Option<crate::Grammar>>) -> Self {
        self.grammar = grammar.into().or(self.grammar);
        self
    }

    /// Tokenizes the prompt now, so that clones need not, and returns its ids.
    pub fn prompt_tokens(&mut self) -> Result<Vec<u32>> {
        let tokens = self.prompt.clone().start(&self.model)?;
        self.prompt = Prompt::Tokens(tokens.clone());
        Ok(tokens)
    }

    /// Checks the prompt and the settings, queues the generation and returns its stream.
    pub fn start(self) -> Result<Stream> {
        let Self { model, mut settings, stops, is_answer, .. } = self;
        let (tokens, loaded) = (self.prompt.start(&model)?, &model.loaded);
        let tokenizer =
            if stops.is_empty() { model.tokenizer().ok() } else { Some(model.tokenizer()?) };
        settings.sampling.seed = self.seed.unwrap_or_else(|| getrandom::u64().unwrap_or_default());
        settings.vocab = tokenizer.map(|tokenizer| tokenizer.vocab_size());
        if !self.ignore_end {
            settings.end_tokens.extend(
                loaded.end_tokens.iter().chain(loaded.end_of_turn.iter().filter(|_| is_answer)),
            );
        }
        if let Some(draft) =
            self.draft.filter(|_| !matches!(settings.speculation, Speculation::Off))
        {
            check_draft(&model, &draft)?;
            settings.speculation = Speculation::Draft(draft.loaded.scheduler.clone());
        }

        #[cfg(feature = "grammar")]
        let constraint =
            self.grammar.map(|grammar| crate::grammar::constraint(&model, &grammar)).transpose()?;
        #[cfg(not(feature = "grammar"))]
        let constraint = None;
        // An answer starts a text of its own, where a continuation carries on the prompt's.
        let text = || {
            let text = TextStream::new(tokenizer?, if is_answer { &[] } else { &tokens }, &stops);
            Some(if constraint.is_some() { text.keeping_first_space() } else { text })
        };
        // The reader may lag behind, so the scheduler looks for stop strings itself.
        let watch = |mut text: TextStream| -> Box<dyn FnMut(u32) -> bool + Send + Sync> {
            Box::new(move |token| {
                text.push(token);
                text.stopped()
            })
        };
        let stop = (!stops.is_empty()).then(text).flatten().map(watch);
        let (text, prompt_tokens) = (text(), tokens.len());
        let ticket = loaded
            .scheduler
            .submit(tokens, Task::Generate(settings, Hooks { constraint, stop }))?;
        Ok(Stream::new(model, ticket, text, prompt_tokens))
    }

    /// Runs to the end.
    pub fn complete(self) -> Result<Completion> {
        self.start()?.complete()
    }

    /// Runs any number of generations in batches, in constant memory, and yields them in order.
    /// Each gives what it would alone, and one that fails does not stop the rest.
    pub fn complete_all(
        generations: impl IntoIterator<Item = Self>,
    ) -> impl Iterator<Item = Result<Completion>> {
        in_order(generations.into_iter().map(Self::start), Stream::prompt_tokens, Stream::complete)
    }
}

fn check_draft(model: &Model, draft: &Model) -> Result<()> {
    if Arc::ptr_eq(&draft.loaded, &model.loaded) {
        return Err(Error::invalid("a model cannot be its own draft; open it twice"));
    }
    let tokenizers = model.tokenizer().ok().zip(draft.tokenizer().ok());
    tokenizers.and_then(|(own, other)| own.first_difference(other)).map_or(Ok(()), |id| {
        Err(Error::invalid(format!(
            "the draft's tokenizer differs from the model's at token {id}; choose a draft of the same family"
        )))
    })
}
