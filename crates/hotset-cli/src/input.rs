//! The text that a command works on.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;

/// Bytes in a text, or in one line of a file that is read by lines: far beyond any context.
const LONGEST_TEXT: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct TextArgs {
    /// The text itself
    #[arg(
        short = 'p',
        long,
        value_name = "TEXT",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    pub prompt: Option<String>,
    /// A file with the text; `-` is stdin
    #[arg(short, long)]
    pub file: Option<PathBuf>,
}

impl TextArgs {
    /// The text, if one was named.
    pub fn read(&self) -> Result<Option<String>> {
        if self.prompt.is_none() && self.file.is_none() {
            return Ok(None);
        }
        self.open()?.whole().map(Some)
    }

    /// The text that was named, or else a pipe on stdin.
    pub fn open(&self) -> Result<Text> {
        match (&self.prompt, &self.file) {
            (Some(text), _) => Ok(Text::new("the text", io::Cursor::new(text.clone()))),
            (_, Some(path)) => Text::file(path),
            (_, None) if io::stdin().is_terminal() => {
                bail!("there is no text; give -f FILE or -p TEXT")
            }
            _ => Ok(Text::stdin()),
        }
    }
}

/// UTF-8, or whatever a byte-order mark says.
pub struct Text {
    name: String,
    reader: Box<dyn BufRead>,
    /// Follows the reading. It is hidden until someone gives it a place.
    pub progress: ProgressBar,
}

impl Text {
    fn new(name: impl ToString, bytes: impl Read + 'static) -> Self {
        let progress = ProgressBar::hidden();
        let decoded = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(progress.wrap_read(bytes));
        Self { name: name.to_string(), reader: Box::new(BufReader::new(decoded)), progress }
    }

    pub fn stdin() -> Self {
        Self::new("stdin", io::stdin())
    }

    /// `-` is stdin.
    pub fn file(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::stdin());
        }
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let (bytes, text) = (file.metadata()?.len(), Self::new(path.display(), file));
        text.progress.set_length(bytes);
        Ok(text)
    }

    pub fn whole(mut self) -> Result<String> {
        let bytes = self.read_up_to(None)?;
        self.decode(bytes)
    }

    /// Without its line ending; `None` after the last. The inner error is of this line alone.
    pub fn line(&mut self) -> Result<Option<Result<String>>> {
        let bytes = self.read_up_to(Some(b'\n'))?;
        let trimmed = |line: String| line.lines().next().unwrap_or_default().to_owned();
        Ok((!bytes.is_empty()).then(|| self.decode(bytes).map(trimmed)))
    }

    fn read_up_to(&mut self, delimiter: Option<u8>) -> Result<Vec<u8>> {
        let (mut bytes, mut reader) = (Vec::new(), self.reader.by_ref().take(LONGEST_TEXT + 1));
        let read = match delimiter {
            Some(delimiter) => reader.read_until(delimiter, &mut bytes),
            None => reader.read_to_end(&mut bytes),
        };
        if read.with_context(|| format!("cannot read {}", self.name))? as u64 > LONGEST_TEXT {
            bail!(
                "{} is past the limit of {} MiB for one text; split it",
                self.name,
                LONGEST_TEXT >> 20
            );
        }
        Ok(bytes)
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<String> {
        String::from_utf8(bytes)
            .with_context(|| format!("{} is not UTF-8; save it as that", self.name))
    }
}
