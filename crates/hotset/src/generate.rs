//! Setting up a generation.

use std::sync::Arc;

use hotset_runtime::{Generation, Settings, Speculation};
use hotset_tokenizer::TextStream;

use crate::{Error, Finish, Message, Model, Result, Sequence, Stream};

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

impl Prompt {
    pub(crate) fn tokens(self, model: &Model) -> Result<Vec<u32>> {
        match self {
            Self::Text(text) => model.encode(&text),
            Self::Tokens(tokens) => Ok(tokens),
            Self::Chat(messages) => Ok(model.tokenizer()?.encode_chat(&messages)?),
        }
    }
}

/// A finished generation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, up to any stop string.
    pub text: String,
    /// The new tokens, without the end token.
    pub tokens: Vec<u32>,
    /// How many tokens the prompt had.
    pub prompt_tokens: usize,
    /// Why it ended.
    pub finish: Finish,
}

/// A generation that has not started. Sampling follows the checkpoint's generation config, and is
/// otherwise greedy. A setter that is given `None` changes nothing.
#[must_use]
pub struct Generate {
    model: Model,
    prompt: Prompt,
    settings: Settings,
    seed: Option<u64>,
    stops: Vec<String>,
    ignore_end: bool,
    draft: Option<Model>,
    sequence: Option<Sequence>,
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
        let settings = Settings { sampling: model.0.sampling, ..Settings::default() };
        let (model, stops) = (model.clone(), Vec::new());
        Self {
            model,
            prompt,
            settings,
            seed: None,
            stops,
            ignore_end: false,
            draft: None,
            sequence: None,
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

    /// Works in `sequence`, so that whatever of the prompt it already holds is not computed again.
    pub fn reuse(mut self, sequence: Sequence) -> Self {
        self.sequence = Some(sequence);
        self
    }

    /// Checks the prompt and the settings, and returns the stream. Nothing is computed until it is read.
    pub fn start(self) -> Result<Stream> {
        let Self { model, prompt, mut settings, seed, stops, ignore_end, draft, sequence } = self;
        let (tokenizer, is_chat) = (model.tokenizer().ok(), matches!(prompt, Prompt::Chat(_)));
        let mut tokens = prompt.tokens(&model)?;
        if tokens.is_empty() {
            let no_start = || {
                Error::invalid("the prompt is empty, and this model has no BOS token to start from")
            };
            tokens.push(model.0.start_token.ok_or_else(no_start)?);
        }

        settings.sampling.seed = seed.unwrap_or_else(|| getrandom::u64().unwrap_or_default());
        settings.vocab = tokenizer.map(|tokenizer| tokenizer.vocab_size());
        if !ignore_end {
            settings.end_tokens.clone_from(&model.0.end_tokens);
            settings
                .end_tokens
                .extend(tokenizer.filter(|_| is_chat).and_then(|t| t.named_token("eos_token")));
        }
        if let Some(draft) = draft.filter(|_| !matches!(settings.speculation, Speculation::Off)) {
            if Arc::ptr_eq(&draft.0, &model.0) {
                return Err(Error::invalid("a model cannot be its own draft; open it twice"));
            }
            if let Some(id) =
                tokenizer.zip(draft.tokenizer().ok()).and_then(|(a, b)| a.first_difference(b))
            {
                return Err(Error::invalid(format!(
                    "the draft's tokenizer differs from the model's at token {id}; choose a draft of the same family"
                )));
            }
            settings.speculation = Speculation::Draft(draft.0.engine.clone());
        }

        let mut sequence = sequence.map_or_else(|| model.sequence(), Ok)?;
        if !Arc::ptr_eq(&sequence.model.0, &model.0) {
            return Err(Error::invalid("the sequence belongs to another model"));
        }
        sequence.inner.assign(&tokens)?;
        let generation = Generation::new(&model.engine(), sequence.inner, settings)?;
        // An answer starts a text of its own, where a continuation carries on the prompt's.
        let text = tokenizer.map(|tokenizer| {
            TextStream::new(tokenizer, if is_chat { &[] } else { &tokens }, &stops)
        });
        Ok(Stream::new(model, generation, text, tokens.len()))
    }

    /// Runs to the end.
    pub fn complete(self) -> Result<Completion> {
        Ok(Self::complete_all([self])?.remove(0))
    }

    /// Runs generations of one model together, reading the weights once for a token of each. Each
    /// gives what it would alone.
    pub fn complete_all(generations: impl IntoIterator<Item = Self>) -> Result<Vec<Completion>> {
        crate::stream::complete_all(generations.into_iter().map(Self::start))
    }
}
