//! The container: metadata, and where each tensor lies.

use std::sync::Arc;

use serde_json::Value;

use super::{ALIGNMENT, MAGIC, kind};
use crate::{
    DType, Result, Tensor,
    checkpoint::Store,
    config::Config,
    cursor::Cursor,
    error::{invalid, unsupported, within},
    limits,
    storage::Storage,
};

#[derive(Debug)]
pub(crate) struct Gguf {
    pub metadata: Config,
    storage: Arc<Storage>,
    entries: Vec<Entry>,
    data_start: usize,
}

#[derive(Debug)]
struct Entry {
    name: String,
    /// Outermost first, the reverse of the file's order.
    shape: Vec<usize>,
    dtype: u32,
    offset: u64,
}

impl Gguf {
    pub fn parse(storage: &Arc<Storage>) -> Result<Self> {
        let cursor = Cursor::new(storage.bytes());
        let mut header = Header { cursor, values_left: limits::METADATA_VALUES };
        if header.cursor.take(MAGIC.len())? != MAGIC {
            return Err(invalid!("not a GGUF file"));
        }
        match header.cursor.read::<u32>()? {
            2 | 3 => {}
            0x0200_0000 | 0x0300_0000 => {
                return Err(unsupported!("big-endian GGUF is not supported"));
            }
            version => return Err(unsupported!("GGUF version {version} is not 2 or 3")),
        }
        let tensors = within("the number of tensors", header.cursor.read()?, limits::TENSORS)?;
        let keys = within("the number of metadata keys", header.cursor.read()?, limits::TENSORS)?;

        let mut metadata = Config::default();
        for _ in 0..keys {
            let (key, kind) = (header.string()?, header.cursor.read()?);
            metadata.values.insert(key, header.value(kind, true)?);
        }
        let entries = (0..tensors).map(|_| header.entry()).collect::<Result<_>>()?;

        let alignment = metadata.parse::<u32>("general.alignment")?.unwrap_or(ALIGNMENT as u32);
        if !alignment.is_power_of_two() {
            return Err(invalid!("`general.alignment` is {alignment}, not a power of two"));
        }
        let data_start = header.cursor.position.next_multiple_of(alignment as usize);
        Ok(Self { metadata, storage: storage.clone(), entries, data_start })
    }

    /// Apart from parsing, so that the tokenizer of a file of an unknown type can still be read.
    pub fn tensors(&self) -> Result<Store> {
        let (mut store, mut total) = (Store::new(), 0);
        // The last tensor first, so that a file that is cut short is told its full size.
        for Entry { name, shape, dtype, offset } in self.entries.iter().rev() {
            let dtype = DType::from_gguf_id(*dtype)?;
            if shape.last().is_some_and(|cols| cols % dtype.block_len() != 0) {
                return Err(invalid!("the rows of `{name}` are not whole blocks of {dtype}"));
            }
            let start =
                usize::try_from(*offset).ok().and_then(|at| at.checked_add(self.data_start));
            let start = start.ok_or_else(|| invalid!("the offset of `{name}` overflows"))?;
            let tensor = Tensor::stored(&self.storage, start, dtype, shape)?;
            // Tensors that share bytes would let a small file ask for any amount of memory.
            total += tensor.rows() * dtype.row_bytes(tensor.cols());
            if total > self.storage.bytes().len() {
                return Err(invalid!("the tensors overlap: they add up to more than the file"));
            }
            if store.insert(name.clone(), tensor).is_some() {
                return Err(invalid!("the tensor `{name}` appears twice"));
            }
        }
        Ok(store)
    }
}

struct Header<'a> {
    cursor: Cursor<'a>,
    values_left: usize,
}

impl Header<'_> {
    fn string(&mut self) -> Result<String> {
        let len: u64 = self.cursor.read()?;
        let end = len.saturating_add(self.cursor.position as u64);
        within("the size of the GGUF header", end, limits::HEADER_BYTES)?;
        Ok(String::from_utf8_lossy(self.cursor.take(len as usize)?).into_owned())
    }

    fn value(&mut self, kind: u32, outermost: bool) -> Result<Value> {
        let cursor = &mut self.cursor;
        Ok(match kind {
            0 => cursor.read::<u8>()?.into(),
            1 => cursor.read::<i8>()?.into(),
            2 => cursor.read::<u16>()?.into(),
            3 => cursor.read::<i16>()?.into(),
            kind::U32 => cursor.read::<u32>()?.into(),
            kind::I32 => cursor.read::<i32>()?.into(),
            kind::F32 => cursor.read::<f32>()?.into(),
            kind::BOOL => (cursor.read::<u8>()? != 0).into(),
            kind::STRING => self.string()?.into(),
            kind::ARRAY if outermost => {
                let (kind, count) = (cursor.read()?, cursor.read()?);
                let count = within("the length of an array", count, self.values_left)?;
                self.values_left -= count;
                (0..count).map(|_| self.value(kind, false)).collect::<Result<_>>()?
            }
            kind::ARRAY => return Err(unsupported!("arrays of arrays are not supported")),
            10 => cursor.read::<u64>()?.into(),
            11 => cursor.read::<i64>()?.into(),
            12 => cursor.read::<f64>()?.into(),
            _ => return Err(invalid!("the header is damaged: no value has type {kind}")),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.string()?;
        let rank = within("a tensor's rank", self.cursor.read::<u32>()?.into(), 4)?;
        let dimension = |_| within("a tensor's dimension", self.cursor.read()?, u32::MAX as usize);
        let mut shape = (0..rank).map(dimension).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, dtype: self.cursor.read()?, offset: self.cursor.read()? })
    }
}
