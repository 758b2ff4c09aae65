//! Models on Hugging Face, through the cache that its other clients share.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use hf_hub::{
    HFClient, HFClientSync, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use hotset_format::{
    PICKLE_ADVICE, SHARD_INDEX, Source, TEXT_FILES, WEIGHTS_FILE, shard_names, split_names,
};

use crate::{
    Download, Error, Result,
    files::{Need, Progress},
};

const SHORT_NAMES: [(&str, &str); 10] = [
    ("stories260K", "karpathy/tinyllamas/stories260K/stories260K.bin"),
    ("stories15M", "karpathy/tinyllamas/stories15M.bin"),
    ("stories42M", "karpathy/tinyllamas/stories42M.bin"),
    ("stories110M", "karpathy/tinyllamas/stories110M.bin"),
    ("pythia-14m", "EleutherAI/pythia-14m"),
    ("gpt2", "openai-community/gpt2"),
    ("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M"),
    ("SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M"),
    ("SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
];
/// Has Llama 2's vocabulary, which llama2.c's models use and their repository lacks.
const LLAMA2_TOKENIZER: (&str, &str) = ("hf-internal-testing", "llama-tokenizer");

/// `owner/repository[/file][@revision]`.
#[derive(Clone, Copy)]
pub(crate) struct Name<'a> {
    owner: &'a str,
    repository: &'a str,
    file: Option<&'a str>,
    revision: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// `None` for what is more likely a mistyped path, which should not be sent anywhere.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (id, revision) =
            text.split_once('@').map_or((text, None), |(id, revision)| (id, Some(revision)));
        let short = SHORT_NAMES.iter().find(|(short, _)| short.eq_ignore_ascii_case(id));
        let id = short.map_or(id, |(_, id)| id);
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
        };
        let is_model_file = |name: &str| name.ends_with(".gguf") || name.ends_with(".bin");
        let mut parts = id.splitn(3, '/');
        let (owner, repository, file) = (parts.next()?, parts.next()?, parts.next());
        let plausible =
            id.split('/').chain(revision.into_iter().flat_map(|r| r.split('/'))).all(is_word)
                && !is_model_file(repository)
                && file.is_none_or(is_model_file)
                && (short.is_some() || !Path::new(owner).is_dir());
        plausible.then_some(Self { owner, repository, file, revision })
    }

    pub fn fetch(self, need: Need, progress: Option<&Progress>) -> Result<Source> {
        let repository = Repository::new(self, progress);
        let Some(file) = self.file else { return Ok(Source::open(repository.checkpoint(need)?)?) };
        let names = split_names(file);
        let wanted = if need == Need::Text { &names[..1] } else { &names[..] };
        let paths =
            wanted.iter().map(|name| repository.require(name)).collect::<Result<Vec<_>>>()?;
        let source = Source::open(&paths[0])?;
        if file.ends_with(".gguf") {
            return Ok(source);
        }
        if let Some((folder, _)) = file.rsplit_once('/')
            && repository.get(&format!("{folder}/tok512.bin"))?.is_some()
        {
            return Ok(source);
        }
        let (owner, name) = LLAMA2_TOKENIZER;
        let name = Name { owner, repository: name, file: None, revision: None };
        Ok(source.with_tokenizer_folder(
            Repository::new(name, progress).require("tokenizer.json")?.with_file_name(""),
        ))
    }
}

struct Repository<'a> {
    name: Name<'a>,
    progress: Option<&'a Progress>,
    /// Its folder in the cache.
    cache: PathBuf,
    /// Once known, all files come from this commit.
    commit: OnceLock<String>,
    offline: bool,
    /// Starting one takes longer than loading a small model, so it waits for a file that is missing.
    client: OnceLock<HFClientSync>,
}

impl<'a> Repository<'a> {
    fn new(name: Name<'a>, progress: Option<&'a Progress>) -> Self {
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let offline = matches!(offline.as_str(), "1" | "on" | "yes" | "true");
        let cache = hf_hub::resolve_cache_dir()
            .join(format!("models--{}--{}", name.owner, name.repository));
        // A cached model is used as it is. Naming a branch asks the hub where that points now.
        let commit = match name.revision {
            Some(hash) if hash.len() == 40 && hash.bytes().all(|b| b.is_ascii_hexdigit()) => {
                Some(hash.to_owned())
            }
            Some(_) if !offline => None,
            revision => {
                fs::read_to_string(cache.join("refs").join(revision.unwrap_or("main"))).ok()
            }
        };
        let commit = commit.map_or_else(OnceLock::new, |commit| commit.trim().to_owned().into());
        Self { name, progress, cache, commit, offline, client: OnceLock::new() }
    }

    fn in_cache(&self, folder: &str, file: &str) -> Option<PathBuf> {
        Some(self.cache.join(folder).join(self.commit.get()?).join(file))
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        self.in_cache("snapshots", file).filter(|path| path.exists())
    }

    /// Fetches only what will be read, and returns the folder.
    fn checkpoint(&self, need: Need) -> Result<PathBuf> {
        let folder = self.require(TEXT_FILES[0])?.with_file_name("");
        let has_weights = self.cached(WEIGHTS_FILE).or_else(|| self.cached(SHARD_INDEX)).is_some();
        if need == Need::Outline && !has_weights {
            return Ok(folder.join(TEXT_FILES[0]));
        }
        let has_tokenizer =
            || self.cached("tokenizer.json").or_else(|| self.cached("tokenizer.model")).is_some();
        for file in &TEXT_FILES[1..] {
            if *file == "tokenizer.model" && has_tokenizer() {
                continue;
            }
            match self.get(file) {
                // Another client may have cached a whole model without asking for every such file.
                Err(_) if has_tokenizer() && (has_weights || need == Need::Text) => break,
                result => result?,
            };
        }
        if need == Need::Text {
            return Ok(folder);
        }
        // Before gigabytes are fetched for a model that cannot run.
        Source::open(&folder)?.check_config()?;
        if self.cached(SHARD_INDEX).is_none() && self.get(WEIGHTS_FILE)?.is_some() {
            return Ok(folder);
        }
        let missing = || self.failure(format!("it has no {WEIGHTS_FILE}; {PICKLE_ADVICE}"));
        for shard in shard_names(&self.get(SHARD_INDEX)?.ok_or_else(missing)?)? {
            self.require(&shard)?;
        }
        Ok(folder)
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        let hint = if self.name.file.is_none() {
            ", or name a file in it, like org/name/model.gguf"
        } else {
            ""
        };
        self.get(file)?.ok_or_else(|| {
            self.failure(format!("the hub has no {file} for it; check the name{hint}"))
        })
    }

    /// `None` if the repository has no such file.
    fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let known_absent = self.in_cache(".no_exist", file);
        match self.cached(file) {
            Some(path) => return Ok(Some(path)),
            None if known_absent.as_ref().is_some_and(|marker| marker.exists()) => return Ok(None),
            None if self.offline => {
                return Err(
                    self.failure(format!("{file} is not cached, and HF_HUB_OFFLINE is set"))
                );
            }
            None => {}
        }
        match self.download(file) {
            Ok(path) => {
                let snapshot = path.ancestors().nth(file.split('/').count()).and_then(Path::file_name);
                self.commit.get_or_init(|| snapshot.unwrap_or_default().to_string_lossy().into_owned());
                Ok(Some(path))
            }
            Err(HFError::EntryNotFound { .. }) => {
                // Mirrors do not say enough for the client to note this. It only saves asking again.
                let note = |marker: PathBuf| fs::create_dir_all(marker.with_file_name("")).and_then(|()| fs::write(marker, ""));
                known_absent.map(note);
                Ok(None)
            }
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. }) => Err(self.failure(
                "it does not exist, or is private or gated; check the name, or accept its terms and set HF_TOKEN",
            )),
            Err(error @ HFError::Request { .. }) => {
                let root = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
                Err(self.failure(format!(
                    "it is not cached, and the hub cannot be reached ({}); check the network and HF_ENDPOINT",
                    root.unwrap_or(&error)
                )))
            }
            Err(error) => Err(self.failure(error)),
        }
    }

    fn download(&self, file: &str) -> Result<PathBuf, HFError> {
        let client = match self.client.get() {
            Some(client) => client,
            None => {
                let client = HFClient::builder().retry_max_attempts(2).build_sync()?;
                self.client.get_or_init(|| client)
            }
        };
        let report =
            self.progress.map(|report| Reporter { file: file.to_owned(), report: report.clone() });
        let revision = self.commit.get().map(String::as_str).or(self.name.revision);
        let repository = client.model(self.name.owner, self.name.repository);
        repository
            .download_file()
            .filename(file)
            .maybe_revision(revision)
            .maybe_progress(report)
            .send()
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::NotFound(format!("cannot get {}/{}: {cause}", self.name.owner, self.name.repository))
    }
}

struct Reporter {
    file: String,
    report: Progress,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        (self.report)(Download { file: &self.file, done, total });
    }
}
