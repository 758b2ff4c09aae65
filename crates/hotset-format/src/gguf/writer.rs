//! Writing the container.

use std::io::{self, Write};

use serde_json::Value;

use super::{ALIGNMENT, MAGIC, kind};
use crate::{DType, Tensor, config::Config};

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

pub(crate) fn write(out: &mut impl Write, metadata: &Config, entries: &[Entry]) -> io::Result<()> {
    out.write_all(&header(metadata, entries))?;

    // A band at a time, so that memory does not grow with the tensor.
    const BAND: usize = 1024;
    for entry in entries {
        for part in &entry.parts {
            for first in (0..part.rows()).step_by(BAND) {
                let band = part.slice(first..part.rows().min(first + BAND));
                let converted = band.to_dtype(entry.dtype);
                (0..band.rows()).try_for_each(|row| out.write_all(converted.row(row)))?;
                band.release();
            }
        }
        out.write_all(
            &[0; ALIGNMENT][..entry.bytes().next_multiple_of(ALIGNMENT) - entry.bytes()],
        )?;
    }
    Ok(())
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
