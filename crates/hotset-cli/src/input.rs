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
    after_cr: bool,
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
        Self {
            name: name.to_string(),
            reader: Box::new(BufReader::new(decoded)),
            after_cr: false,
            progress,
        }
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
        let bytes = self.read_up_to(false)?;
        self.decode(bytes)
    }

    /// Without its line ending, which is LF, CRLF or CR; `None` after the last. The inner error is
    /// of this line alone.
    pub fn line(&mut self) -> Result<Option<Result<String>>> {
        let mut bytes = self.read_up_to(true)?;
        // Looking for the LF any sooner could wait for a line that is not coming.
        if self.after_cr && bytes == b"\n" {
            bytes = self.read_up_to(true)?;
        }
        let is_past_end = bytes.is_empty();
        self.after_cr = bytes.pop_if(|last| ends_line(last)) == Some(b'\r');
        Ok((!is_past_end).then(|| self.decode(bytes)))
    }

    fn read_up_to(&mut self, end_of_line: bool) -> Result<Vec<u8>> {
        let (mut bytes, mut reader) = (Vec::new(), self.reader.by_ref().take(LONGEST_TEXT + 1));
        let read = if end_of_line {
            read_line(&mut reader, &mut bytes)
        } else {
            reader.read_to_end(&mut bytes)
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

fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    while !line.last().is_some_and(ends_line) {
        let Some(part) = reader.fill_buf()?.split_inclusive(ends_line).next() else { break };
        line.extend(part);
        let len = part.len();
        reader.consume(len);
    }
    Ok(line.len())
}
