//! A loaded model.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use hotset_format::{Precision, Source};
use hotset_runtime::{Scheduler, Ticket, Until};

use crate::{
    Accuracy, Error, Gates, Generate, Info, Load, Location, Message, Options, Prompt, Reads,
    Result, Sampling, Sequence, Timings, Tokenizer, Workload, device::Opened,
};

const USUAL_KV_MEMORY: usize = 2 << 30;

/// A model on its workers. Clones share it.
///
/// Calls from all threads go through one scheduler, which batches them token by token and computes
/// a start that they share only once. A lone call runs on its own thread, with no hand-over.
#[derive(Clone)]
pub struct Model {
    pub(crate) loaded: Arc<Loaded>,
    is_cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

pub(crate) struct Loaded {
    pub scheduler: Scheduler,
    /// A model without a usable tokenizer still works on ids.
    tokenizer: Result<Tokenizer, hotset_tokenizer::Error>,
    #[cfg(feature = "grammar")]
    pub grammars: std::sync::OnceLock<Result<hotset_tokenizer::Grammars, hotset_tokenizer::Error>>,
    pub start_token: Option<u32>,
    pub end_tokens: Vec<u32>,
    /// Also ends an answer in a chat.
    pub end_of_turn: Option<u32>,
    pub sampling: Sampling,
    precision: Precision,

    info: Info,
}

impl Model {
    /// Loads `model` with the default [`Options`].
    pub fn open(model: impl Into<Location>) -> Result<Self> {
        Options::new().open(model)
    }

    pub(crate) fn load(source: &Source, options: &Options) -> Result<Self> {
        let device = Opened::new(options)?;
        let ram = options.memory();
        let read_text = || {
            let text = source.text()?;
            let (start_token, end_tokens, sampling) =
                (text.start_token, text.end_tokens.clone(), text.sampling);
            Ok::<_, Error>((start_token, end_tokens, sampling, Tokenizer::new(text)))
        };
        let pack = || device.load(Arc::new(source.checkpoint()?), options, ram);
        let (packed, text) = thread::scope(|scope| {
            let text = scope.spawn(read_text);
            (pack(), text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let ((engine, info), (start_token, mut end_tokens, sampling, tokenizer)) = (packed?, text?);
        let named = |name| tokenizer.as_ref().ok()?.named_token(name);
        if end_tokens.is_empty() {
            end_tokens.extend(named("eos_token"));
        }
        let kv_memory =
            options.kv_memory.unwrap_or(USUAL_KV_MEMORY.max(engine.kv_bytes(info.plan.context)));
        let kv_memory =
            info.plan.tiers.kv_memory.map_or(kv_memory, |most| kv_memory.min(most as usize));
        let loaded = Loaded {
            scheduler: Scheduler::new(engine, kv_memory),
            #[cfg(feature = "grammar")]
            grammars: std::sync::OnceLock::new(),
            start_token: start_token.or_else(|| named("bos_token")),
            end_of_turn: named("eos_token"),
            sampling: sampling.into(),
            precision: options.plan.precision,
            tokenizer,
            end_tokens,
            info,
        };
        Ok(Self { loaded: Arc::new(loaded), is_cancelled: None })
    }

    /// The same model, whose blocking calls ask `is_cancelled` every few milliseconds, even in the
    /// middle of a prompt, and fail once it says yes.
    ///
    /// ```no_run
    /// # let model = hotset::Model::open("model.gguf")?;
    /// let start = std::time::Instant::now();
    /// let hurried = model.cancel_when(move || start.elapsed().as_millis() > 50);
    /// let answer = hurried.generate("Dear").complete();
    /// assert!(answer.is_ok() || answer.is_err_and(|error| error.is_cancelled()));
    /// # Ok::<(), hotset::Error>(())
    /// ```
    pub fn cancel_when(&self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { loaded: self.loaded.clone(), is_cancelled: Some(Arc::new(is_cancelled)) }
    }

    pub(crate) fn wait(&self, ticket: &mut Ticket, until: Until) {
        const ASK_EVERY: Duration = Duration::from_millis(10);
        if let Some(is_cancelled) = &self.is_cancelled {
            while !is_cancelled() {
                if ticket.wait(until, Some(Instant::now() + ASK_EVERY)) {
                    return;
                }
            }
            ticket.cancel();
        }
        ticket.wait(until, None);
    }

    /// How busy it is.
    pub fn activity(&self) -> Load {
        self.loaded.scheduler.load()
    }

    /// What it has read from disk so far, if its weights are streamed. Any thread may ask at any time.
    pub fn reads(&self) -> Option<Reads> {
        self.loaded.scheduler.reads()
    }

    /// Whether a sequence of `tokens` stays within [`Options::kv_memory`].
    pub fn fits_kv_memory(&self, tokens: usize) -> bool {
        self.loaded.scheduler.fits(tokens)
    }

    /// The model's shape, and where it lives.
    pub fn info(&self) -> &Info {
        &self.loaded.info
    }

    /// Its tokenizer, or why it has none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.loaded.tokenizer.as_ref().map_err(|error| error.clone().into())
    }

    /// The ids of `text`, with any BOS that the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer()?.encode(text, true)?)
    }

    /// The text of `tokens`. Where they lack the BOS that [`Self::encode`] adds, they continue a
    /// text, and keep the space that they start with.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.tokenizer()?.decode_framed(tokens))
    }

    /// Continues a text, or a run of ids.
    pub fn generate(&self, prompt: impl Into<Prompt>) -> Generate {
        Generate::new(self, prompt.into())
    }

    /// Answers a conversation, through the model's chat template.
    pub fn chat(&self, messages: &[Message]) -> Generate {
        Generate::new(self, Prompt::Chat(messages.to_vec()))
    }

    /// An empty sequence.
    pub fn sequence(&self) -> Result<Sequence> {
        Sequence::new(self)
    }

    /// Compares the engine with a plain f32 computation on the same weights, and gives the gates
    /// that the result should pass. Other calls wait meanwhile.
    pub fn check(&self, text: impl Into<Prompt>) -> Result<(Accuracy, Gates)> {
        let (tokens, mut engine) = (text.into().tokens(self)?, self.loaded.scheduler.engine());
        Ok((engine.check(&tokens, self.loaded.precision)?, engine.gates()))
    }

    /// Times decoding and prompts, on the tokens of `text` if it has any and otherwise on random
    /// ones. Other calls wait meanwhile.
    pub fn bench(&self, workload: Workload, text: &[u32]) -> Result<Timings> {
        Ok(self.loaded.scheduler.engine().bench(workload, text)?)
    }
}
