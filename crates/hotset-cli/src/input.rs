//! The text that a command works on.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;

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
        self.open()?.read_up_to(None).map(|text| Some(text.unwrap_or_default()))
    }

    /// The text that was named, or else a pipe on stdin.
    pub fn open(&self) -> Result<Text> {
        match (&self.prompt, &self.file) {
            (Some(text), _) => Ok(Text::new("the text", io::Cursor::new(text.clone()))),
            (_, Some(path)) if path != Path::new("-") => {
                let file =
                    File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
                Ok(Text::new(path.display(), file))
            }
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
}

impl Text {
    fn new(name: impl ToString, bytes: impl Read + 'static) -> Self {
        let decoded =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Self { name: name.to_string(), reader: Box::new(BufReader::new(decoded)) }
    }

    pub fn stdin() -> Self {
        Self::new("stdin", io::stdin())
    }

    pub fn whole(mut self) -> Result<String> {
        Ok(self.read_up_to(None)?.unwrap_or_default())
    }

    /// Without its line ending; `None` after the last.
    pub fn line(&mut self) -> Result<Option<String>> {
        Ok(self
            .read_up_to(Some(b'\n'))?
            .map(|line| line.lines().next().unwrap_or_default().to_owned()))
    }

    fn read_up_to(&mut self, delimiter: Option<u8>) -> Result<Option<String>> {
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
        let text = String::from_utf8(bytes)
            .with_context(|| format!("{} is not UTF-8; save it as that", self.name))?;
        Ok(Some(text).filter(|text| !text.is_empty()))
    }
}
