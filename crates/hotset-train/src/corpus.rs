//! Reading, cleaning and dividing the text.

use std::{collections::HashSet, fs, path::Path};

use walkdir::WalkDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Result};

const LEAST_BYTES: usize = 50_000;
/// More than a CPU could train on in a week.
const MOST_BYTES: u64 = 2 << 30;
const LONGEST_DOCUMENT: usize = 32 << 10;
/// One document in this many is held out, up to [`MOST_HELD_OUT`] bytes.
const HELD_OUT_EVERY: usize = 30;
const MOST_HELD_OUT: usize = 1 << 20;

/// Clean documents. Each is a file, or a part of a long one that ends at a paragraph.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Corpus {
    /// Those that are learned from.
    pub training: Vec<String>,
    /// Those that are only measured on.
    pub held_out: Vec<String>,
    /// Files that were left out because they are not text.
    pub binary_files: usize,
    /// Files from which bytes were dropped because they are not UTF-8.
    pub damaged_files: usize,
}

impl Corpus {
    /// Reads a file, or every file under a folder but the hidden ones.
    pub fn read(path: &Path) -> Result<Self> {
        let (mut corpus, mut texts, mut bytes) = (Self::default(), Vec::new(), 0);
        let is_shown = |entry: &walkdir::DirEntry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        for entry in WalkDir::new(path)
            .follow_links(true)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_shown)
        {
            let entry = entry.map_err(|error| Error::io(path)(error.into()))?;
            // A model that is being trained into this folder is no part of its own corpus.
            if !entry.file_type().is_file()
                || entry.path().extension().is_some_and(|own| own == "gguf" || own == "resume")
            {
                continue;
            }
            bytes += entry.path().metadata().map_err(Error::io(entry.path()))?.len();
            if bytes > MOST_BYTES {
                return Err(Error::Invalid(format!(
                    "{} is past the limit of {} GiB; use a part of it",
                    path.display(),
                    MOST_BYTES >> 30
                )));
            }
            let contents = fs::read(entry.path()).map_err(Error::io(entry.path()))?;
            match encoding_rs::UTF_8.decode(&contents) {
                (text, ..) if text.contains('\0') => corpus.binary_files += 1,
                (text, _, is_damaged) => {
                    corpus.damaged_files += usize::from(is_damaged);
                    texts.push(clean(&text));
                }
            }
        }

        let longest = (texts.iter().map(String::len).sum::<usize>() / (2 * HELD_OUT_EVERY))
            .clamp(512, LONGEST_DOCUMENT);
        let mut seen = HashSet::new();
        let unique = |text: &&str| seen.insert(xxh3_64(text.as_bytes()));
        let documents: Vec<_> =
            texts.iter().flat_map(|text| parts(text, longest)).filter(unique).collect();
        let total: usize = documents.iter().map(|document| document.len()).sum();
        if total < LEAST_BYTES {
            return Err(Error::Invalid(format!(
                "{} has {total} bytes of distinct text, and training needs at least {LEAST_BYTES}; a few megabytes are better",
                path.display()
            )));
        }
        let every = HELD_OUT_EVERY.max(total / MOST_HELD_OUT);
        for (index, document) in documents.into_iter().enumerate() {
            let side = if index % every == every / 2 {
                &mut corpus.held_out
            } else {
                &mut corpus.training
            };
            side.push(document.to_owned());
        }
        Ok(corpus)
    }
}

/// One kind of line ending, no control characters or trailing space, and single blank lines.
fn clean(text: &str) -> String {
    let is_kept = |c: &char| {
        (*c == '\t' || !c.is_control()) && !matches!(*c, '\u{feff}' | char::REPLACEMENT_CHARACTER)
    };
    let mut cleaned = String::new();
    for line in text.lines().flat_map(|line| line.split('\r')) {
        let line: String = line.chars().filter(is_kept).collect();
        if !line.trim_end().is_empty() || !(cleaned.is_empty() || cleaned.ends_with("\n\n")) {
            cleaned.extend([line.trim_end(), "\n"]);
        }
    }
    cleaned.truncate(cleaned.trim_end().len());
    cleaned
}

/// Cuts `text` into parts of at most `longest` bytes, at the best break in the second half of each.
fn parts(mut text: &str, longest: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let start = &text[..text.floor_char_boundary(longest)];
        let breaks = ["\n\n", "\n", " "]
            .into_iter()
            .filter_map(|mark| Some(start.rfind(mark)? + mark.len()));
        let end = breaks
            .filter(|_| start.len() < text.len())
            .find(|end| *end > longest / 2)
            .unwrap_or(start.len());
        let part;
        (part, text) = text.split_at(end);
        (!part.is_empty()).then_some(part)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cleaning_undoes_how_a_file_was_saved() {
        for text in ["a b\n\nc", "\u{feff}\r\na b \r\n\r\n\r\n\r\nc\u{1a}\r\n", "a b\r\rc\r"] {
            assert_eq!(clean(text), "a b\n\nc");
        }
    }

    #[test]
    fn parts_add_up_and_end_at_breaks() {
        let text = "one two\n\nthree four five ééééééééé";
        assert_eq!(
            parts(text, 13).collect::<Vec<_>>(),
            ["one two\n\n", "three four ", "five éééé", "ééééé"]
        );
    }
}
