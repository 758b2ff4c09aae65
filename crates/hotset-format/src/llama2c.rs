//! llama2.c's float checkpoints (the legacy layout and version 1) and its `tokenizer.bin`.

use std::{path::Path, sync::Arc};

use crate::{
    Checkpoint, DType, Error, Result, Tensor, TextSpec, TokenKind, TokenizerData, Vocabulary,
    VocabularyKind,
    checkpoint::Store,
    config::Config,
    cursor::Cursor,
    error::{invalid, unsupported, within},
    folder, limits,
    storage::Storage,
};

const MAGIC: u32 = u32::from_be_bytes(*b"ak42");
const BOS: u32 = 1;
const EOS: u32 = 2;

#[derive(Debug)]
pub(crate) struct Llama2c {
    storage: Arc<Storage>,
    config: Config,
    /// Width, feed-forward, layers, heads, KV heads, vocabulary and context.
    sizes: [usize; 7],
    tied_head: bool,
    legacy: bool,
}

impl Llama2c {
    /// The legacy layout has no magic number, so a header that makes no sense gives `None`.
    pub fn parse(storage: &Arc<Storage>) -> Result<Option<Self>> {
        let mut cursor = Cursor::new(storage.bytes());
        let legacy = cursor.read::<u32>().ok() != Some(MAGIC);
        if legacy {
            cursor = Cursor::new(storage.bytes());
        } else if cursor.read::<u32>()? != 1 {
            return Err(unsupported!("only float llama2.c files are read; export it as version 1"));
        }
        let Ok(mut header) = cursor.read::<[i32; 7]>() else { return Ok(None) };
        let tied_head = if legacy { header[5] > 0 } else { cursor.read::<u8>()? != 0 };
        header[5] = header[5].wrapping_abs();

        let options = [
            ("hidden_size", limits::WIDTH),
            ("intermediate_size", limits::WIDTH),
            ("num_hidden_layers", limits::LAYERS),
            ("num_attention_heads", limits::HEAD),
            ("num_key_value_heads", limits::HEAD),
            ("vocab_size", limits::VOCABULARY),
            ("max_position_embeddings", limits::CONTEXT),
        ];
        // Its queries and keys are ordered as GGUF's are.
        let mut config = Config { from_gguf: true, ..Config::default() };
        config.set("general.architecture", "llama");
        config.set("rms_norm_eps", 1e-5);
        let sizes = header.map(|size| size as usize);
        for ((key, limit), size) in options.into_iter().zip(sizes) {
            if !(1..=limit).contains(&size) {
                return Ok(None);
            }
            config.set(key, size);
        }
        Ok(Some(Self { storage: storage.clone(), config, sizes, tied_head, legacy }))
    }

    pub fn checkpoint(&self, path: &Path) -> Result<Checkpoint> {
        let [width, hidden, layers, heads, kv_heads, vocab, context] = self.sizes;
        let keys = width / heads * kv_heads;
        let parts = [
            ("token_embd", vocab, width),
            ("blk.attn_norm", 1, width),
            ("blk.attn_q", width, width),
            ("blk.attn_k", keys, width),
            ("blk.attn_v", keys, width),
            ("blk.attn_output", width, width),
            ("blk.ffn_norm", 1, width),
            ("blk.ffn_gate", hidden, width),
            ("blk.ffn_down", width, hidden),
            ("blk.ffn_up", hidden, width),
            ("output_norm", 1, width),
            ("rotary tables", context, width / heads),
            ("output", vocab, width),
        ];
        let (order, mut offset): (&[usize], _) = match self.legacy {
            true => (&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12], 28),
            false => (&[1, 6, 10, 0, 2, 3, 4, 5, 7, 8, 9, 12], 256),
        };
        let order = &order[..order.len() - usize::from(self.tied_head)];

        let mut places = Vec::new();
        for (name, rows, cols) in order.iter().map(|&index| parts[index]) {
            let names = match name.strip_prefix("blk.") {
                Some(name) => {
                    (0..layers).map(|layer| format!("blk.{layer}.{name}.weight")).collect()
                }
                None => vec![format!("{name}.weight")],
            };
            for name in names {
                places.push((name, offset, [rows, cols]));
                offset += DType::F32.row_bytes(rows * cols);
            }
        }
        if offset > self.storage.bytes().len() {
            return Err(Error::cut_short(offset, self.storage.bytes().len()));
        }
        let mut store = Store::new();
        for (name, offset, shape) in places {
            store.insert(name, Tensor::stored(&self.storage, offset, DType::F32, &shape)?);
        }
        store.remove("rotary tables.weight");
        Checkpoint::new(&self.config, &store, vec![path.to_owned()])
    }

    /// The tokenizer comes from `tok<size>.bin`, `tokenizer.bin` or a checkpoint's usual files.
    pub fn text(&self, folder: &Path) -> Result<TextSpec> {
        let vocab = self.sizes[5];
        let own = [format!("tok{vocab}.bin"), "tokenizer.bin".into()].map(|name| folder.join(name));
        let tokenizer = match own.iter().find(|path| path.exists()) {
            Some(path) => {
                let read = read_tokenizer(Storage::map(path)?.bytes(), vocab);
                Some(TokenizerData::Vocabulary(read.map_err(|error| error.in_file(path))?))
            }
            None => folder::tokenizer(folder)?,
        };
        // These models were trained with BOS between stories, and no EOS.
        let end_tokens = vec![EOS, BOS];
        Ok(TextSpec { tokenizer, start_token: Some(BOS), end_tokens, ..TextSpec::default() })
    }
}

pub(crate) fn read_tokenizer(bytes: &[u8], count: usize) -> Result<Vocabulary> {
    let mut cursor = Cursor::new(bytes);
    let longest = within("the longest token", cursor.read::<u32>()?.into(), limits::HEAD)?;
    let (mut tokens, mut scores) = (Vec::new(), Vec::new());
    for id in 0..count {
        scores.push(cursor.read::<f32>()?);
        let len = within("a token's length", cursor.read::<u32>()?.into(), longest)?;
        let text = String::from_utf8_lossy(cursor.take(len)?);
        tokens.push(match id {
            0 => (text.into_owned(), TokenKind::Unknown),
            1 | 2 => (text.trim().to_owned(), TokenKind::Control),
            3..259 if text.starts_with("<0x") => (text.into_owned(), TokenKind::Byte),
            _ => (text.replace(' ', "\u{2581}"), TokenKind::Normal),
        });
    }
    if cursor.position != bytes.len() {
        return Err(invalid!("this tokenizer has more than the model's {count} tokens"));
    }
    let kind =
        VocabularyKind::SentencePiece { scores, space_prefix: true, markers_take_spaces: false };
    Ok(Vocabulary { kind, tokens, prefix: Some(BOS), suffix: None, json: None })
}
