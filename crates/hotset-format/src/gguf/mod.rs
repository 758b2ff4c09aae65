//! GGUF, versions 2 and 3.

pub(crate) mod options;
pub(crate) mod reader;
pub(crate) mod text;
pub(crate) mod writer;

use std::path::Path;

use crate::{
    Checkpoint, Result,
    error::{invalid, within},
    limits,
    storage::Storage,
};
use reader::Gguf;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT: usize = 32;

/// The numbers of the types of metadata values.
mod kind {
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
}

/// Every part of the split model that `name`, like `model-00001-of-00003.gguf`, belongs to.
/// Any other name stands alone.
pub fn split_names(name: &str) -> Vec<String> {
    let parts = || {
        let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, own) = start.rsplit_once('-')?;
        let numbered = own.len() == 5 && count.len() == 5 && own.parse::<usize>().is_ok();
        let total = count.parse().ok().filter(|n| numbered && (1..=limits::FILES).contains(n))?;
        Some((1..=total).map(|part: usize| format!("{stem}-{part:05}-of-{count}.gguf")).collect())
    };
    parts().unwrap_or_else(|| vec![name.to_owned()])
}

/// Opens a file, or whichever file of its split model holds the metadata.
pub(crate) fn open_first(path: &Path, storage: &std::sync::Arc<Storage>) -> Result<Gguf> {
    let gguf = Gguf::parse(storage).map_err(|error| error.in_file(path))?;
    if gguf.metadata.parse::<u64>("split.no")?.unwrap_or(0) == 0 {
        return Ok(gguf);
    }
    let first = &part_paths(path, &gguf)?[0];
    Gguf::parse(&Storage::map(first)?).map_err(|error| error.in_file(first))
}

fn part_paths(path: &Path, gguf: &Gguf) -> Result<Vec<std::path::PathBuf>> {
    let count = gguf.metadata.optional_count("split.count", limits::FILES)?.unwrap_or(1);
    let names = split_names(&path.file_name().unwrap_or_default().to_string_lossy());
    match count {
        1 => Ok(vec![path.to_owned()]),
        _ if names.len() == count => {
            Ok(names.iter().map(|name| path.with_file_name(name)).collect())
        }
        _ => {
            Err(invalid!("this is one of {count} parts; name them like x-00001-of-{count:05}.gguf"))
        }
    }
}

pub(crate) fn checkpoint(path: &Path, first: &Gguf) -> Result<Checkpoint> {
    let files = part_paths(path, first).map_err(|error| error.in_file(path))?;
    let mut store = first.tensors().map_err(|error| error.in_file(&files[0]))?;
    for part in &files[1..] {
        let tensors = Gguf::parse(&Storage::map(part)?).and_then(|gguf| gguf.tensors());
        store.extend(tensors.map_err(|error| error.in_file(part))?);
        within("the number of tensors", store.len() as u64, limits::TENSORS)?;
    }
    options::read(&first.metadata, &mut store)
        .and_then(|config| Checkpoint::new(&config, &store, files))
        .map_err(|error| error.in_file(path))
}
