//! Writing the container.

use std::{
    fs::File,
    io::{Seek, SeekFrom, Write},
    path::Path,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use serde_json::Value;

use super::{ALIGNMENT, MAGIC, kind};
use crate::{DType, Error, Reader, Result, Tensor, config::Config};

/// A tensor to write: the rows of `parts`, one after another, converted to `dtype`.
#[derive(Clone)]
pub(crate) struct Entry {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub parts: Vec<Tensor>,
}

impl Entry {
    fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.rows() * self.dtype.row_bytes(part.cols())).sum()
    }
}

/// Whole numbers are written as `u32`, or in an array as `i32`, and others as `f32`: the types
/// that llama.cpp asks for.
fn header(metadata: &Config, entries: &[Entry]) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    header.extend(3u32.to_le_bytes());
    put_count(&mut header, entries.len());
    put_count(&mut header, metadata.values.len());
    for (key, value) in &metadata.values {
        put_string(&mut header, key);
        header.extend(kind_of(value, kind::U32).to_le_bytes());
        put_value(&mut header, value);
    }
    let mut offset = 0;
    for entry in entries {
        put_string(&mut header, &entry.name);
        header.extend((entry.shape.len() as u32).to_le_bytes());
        entry.shape.iter().rev().for_each(|&dimension| put_count(&mut header, dimension));
        header.extend(entry.dtype.gguf_id().to_le_bytes());
        put_count(&mut header, offset);
        offset += entry.bytes().next_multiple_of(ALIGNMENT);
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    header
}

pub(crate) fn file_size(metadata: &Config, entries: &[Entry]) -> usize {
    let data = entries.iter().map(|entry| entry.bytes().next_multiple_of(ALIGNMENT));
    header(metadata, entries).len() + data.sum::<usize>()
}

/// Fills an empty file on all cores. Each converts a band at a time and puts it in its place, so
/// memory does not grow with the model.
pub(crate) fn write(
    (file, path): (&File, &Path),
    metadata: &Config,
    entries: &[Entry],
) -> Result<()> {
    let (header, out) = (header(metadata, entries), Mutex::new(file));
    let write_at = |offset: usize, bytes: &[u8]| {
        let mut file = out.lock().unwrap_or_else(PoisonError::into_inner);
        let written = file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(bytes));
        written.map_err(Error::io("write", path))
    };
    write_at(0, &header)?;

    let (bands, has_failed) = (Mutex::new(bands(header.len(), entries)), AtomicBool::new(false));
    let next = || bands.lock().ok()?.next().filter(|_| !has_failed.load(Relaxed));
    let work = || {
        let (mut reader, mut bytes) = (Reader::default(), Vec::new());
        let written = std::iter::from_fn(next).try_for_each(|(offset, band, dtype)| {
            let converted = band.fetch(&mut reader)?.to_dtype(dtype);
            bytes.clear();
            (0..band.rows()).for_each(|row| bytes.extend_from_slice(converted.row(row)));
            write_at(offset, &bytes)
        });
        written.inspect_err(|_| has_failed.store(true, Relaxed))
    };
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // If no more threads are to be had, those that there are do it all.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let others: Vec<_> = (1..cores).map_while(spawn).collect();
        work()?;
        others.into_iter().try_for_each(|other| other.join().expect("converting does not panic"))
    })?;
    // Padding was skipped, and reads as zeros.
    file.set_len(file_size(metadata, entries) as u64).map_err(Error::io("write", path))
}

/// Each band of rows in the file's order, with its offset there and the type that it takes.
fn bands(start: usize, entries: &[Entry]) -> impl Iterator<Item = (usize, Tensor, DType)> {
    const BAND_BYTES: usize = 1 << 20;
    let parts = entries.iter().flat_map(|entry| {
        entry.parts.iter().enumerate().map(|(index, part)| (index == 0, part, entry.dtype))
    });
    let mut end = start;
    parts.flat_map(move |(is_first, part, dtype)| {
        let start = if is_first { end.next_multiple_of(ALIGNMENT) } else { end };
        let (row_bytes, step) = (dtype.row_bytes(part.cols()), part.band_rows(BAND_BYTES, 1));
        end = start + part.rows() * row_bytes;
        (0..part.rows()).step_by(step).map(move |first| {
            (start + first * row_bytes, part.slice(first..part.rows().min(first + step)), dtype)
        })
    })
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_count(out, text.len());
    out.extend(text.as_bytes());
}

fn kind_of(value: &Value, integer: u32) -> u32 {
    match value {
        Value::Bool(_) => kind::BOOL,
        Value::String(_) => kind::STRING,
        Value::Array(_) => kind::ARRAY,
        _ if value.is_u64() => integer,
        _ => kind::F32,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Bool(flag) => out.push((*flag).into()),
        Value::String(text) => put_string(out, text),
        Value::Array(values) => {
            out.extend(
                values.first().map_or(kind::STRING, |v| kind_of(v, kind::I32)).to_le_bytes(),
            );
            put_count(out, values.len());
            values.iter().for_each(|value| put_value(out, value));
        }
        number => out.extend(match number.as_u64() {
            Some(whole) => (whole as u32).to_le_bytes(),
            None => (number.as_f64().unwrap_or(0.0) as f32).to_le_bytes(),
        }),
    }
}
