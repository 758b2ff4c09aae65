//! A Hugging Face checkpoint: `config.json`, safetensors and the tokenizer's files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path},
};

use safetensors::{Dtype, tensor::Metadata};
use serde_json::Value;

use crate::{
    Checkpoint, DType, Error, ModelSpec, Result, SamplingDefaults, Tensor, TextSpec, TokenizerData,
    TokenizerJson,
    checkpoint::Store,
    config::Config,
    error::{invalid, unsupported, within},
    family::Family,
    limits, sentencepiece,
    storage::Storage,
    tensor::fp8,
    text::read_text,
};

/// The weights of a checkpoint that is not sharded.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// Lists the files of a checkpoint that is.
pub const SHARD_INDEX: &str = "model.safetensors.index.json";
/// The other files that are read, where they exist.
pub const TEXT_FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

/// What to tell someone whose checkpoint has only `pytorch_model.bin`.
pub const PICKLE_ADVICE: &str = "pickled weights can run code, so they are not read. Convert them \
    with transformers: AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(FOLDER)";

fn read_config(path: &Path) -> Result<Option<Config>> {
    let parse = |text: String| Config::from_json(&text).map_err(|error| error.in_file(path));
    read_text(path)?.map(parse).transpose()
}

/// The files that a [`SHARD_INDEX`] names, all of which lie beside it.
pub fn shard_names(index: &Path) -> Result<Vec<String>> {
    let names = || {
        let files: Option<BTreeMap<String, String>> =
            read_config(index)?.unwrap_or_default().parse("weight_map")?;
        let files = files.ok_or_else(|| invalid!("`weight_map` is missing"))?;
        let names: BTreeSet<String> = files.into_values().collect();
        within("the number of shards", names.len() as u64, limits::FILES)?;
        let is_plain = |name: &&String| {
            matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
        };
        match names.iter().find(|name| !is_plain(name)) {
            Some(name) => Err(invalid!("the shard `{name}` lies outside the checkpoint's folder")),
            None => Ok(names.into_iter().collect()),
        }
    };
    names().map_err(|error| error.in_file(index))
}

pub(crate) fn config(folder: &Path) -> Result<Config> {
    Ok(supported(&folder.join("config.json"))?.0)
}

fn supported(path: &Path) -> Result<(Config, ModelSpec)> {
    let config = read_config(path)?.ok_or_else(|| {
        let folder = path.parent().unwrap_or(path).display();
        invalid!("{folder} has no config.json; name a checkpoint folder or a GGUF file")
    })?;
    let spec = Family::of(&config).and_then(|family| family.spec(&config));
    spec.map(|spec| (config, spec)).map_err(|error| error.in_file(path))
}

/// Pickled ones count, so that their owner is told how to convert them.
pub(crate) fn has_weights(folder: &Path) -> bool {
    let names = [WEIGHTS_FILE, SHARD_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"];
    names.iter().any(|name| folder.join(name).exists())
}

/// The spec in the config at `path`, and the type that its matrices would run in.
pub(crate) fn outline(path: &Path) -> Result<(ModelSpec, DType)> {
    let (config, spec) = supported(path)?;
    let named = config.get("dtype").or(config.get("torch_dtype"));
    let dtype = match named.map_or(Some("float32"), Value::as_str) {
        _ if fp8::block_size(&config)?.is_some() => DType::BF16,
        Some("bfloat16") => DType::BF16,
        Some("float16") => DType::F16,
        Some("float32") => DType::F32,
        _ => {
            let named = named.map(Value::to_string).unwrap_or_default();
            return Err(unsupported!("the dtype {named:.80} is not supported").in_file(path));
        }
    };
    Ok((spec, dtype))
}

pub(crate) fn checkpoint(folder: &Path) -> Result<Checkpoint> {
    // Before the weights, whose names and types would give a worse message.
    let config = config(folder)?;
    let names = if folder.join(WEIGHTS_FILE).exists() {
        vec![WEIGHTS_FILE.to_owned()]
    } else if folder.join(SHARD_INDEX).exists() {
        shard_names(&folder.join(SHARD_INDEX))?
    } else {
        return Err(unsupported!("{} has no {WEIGHTS_FILE}; {PICKLE_ADVICE}", folder.display()));
    };
    let (mut store, mut codes, mut files) = (Store::new(), Vec::new(), Vec::new());
    for path in names.iter().map(|name| folder.join(name)) {
        let storage = Storage::map(&path)?;
        read_safetensors(&storage, &mut store, &mut codes).map_err(|error| error.in_file(&path))?;
        files.push(path);
    }
    files.extend(TEXT_FILES.iter().chain([&SHARD_INDEX]).map(|name| folder.join(name)));
    // Only now, as a matrix and its scales can lie in different shards.
    fp8::attach_scales(&config, codes, &mut store)
        .and_then(|()| Checkpoint::new(&config, &store, files))
        .map_err(|error| error.in_file(folder))
}

/// FP8 matrices go to `codes`.
fn read_safetensors(
    storage: &std::sync::Arc<Storage>,
    store: &mut Store,
    codes: &mut Vec<(String, fp8::Codes)>,
) -> Result<()> {
    let bytes = storage.bytes();
    let (size, rest) = bytes.split_first_chunk().ok_or(Error::cut_short(8, bytes.len()))?;
    let size =
        within("the safetensors header's size", u64::from_le_bytes(*size), limits::HEADER_BYTES)?;
    let header = rest.get(..size).ok_or(Error::cut_short(8 + size, bytes.len()))?;
    // Deserializing validates the offsets against the shapes.
    let metadata: Metadata = serde_json::from_slice(header)
        .map_err(|e| invalid!("a damaged safetensors header: {e}"))?;
    let tensors = metadata.tensors();
    within(
        "the number of tensors",
        (store.len() + codes.len() + tensors.len()) as u64,
        limits::TENSORS,
    )?;
    let needed = metadata.data_len().saturating_add(8 + size);
    if needed > bytes.len() {
        return Err(Error::cut_short(needed, bytes.len()));
    }
    for (name, info) in tensors {
        let offset = 8 + size + info.data_offsets.0;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F8_E4M3 if name.ends_with(".weight") => {
                codes.push((name, fp8::Codes::stored(storage, offset, &info.shape)?));
                continue;
            }
            other if name.ends_with(".weight") => {
                return Err(unsupported!(
                    "`{name}` is {other}; only F32, F16, BF16 and F8_E4M3 are read"
                ));
            }
            // Masks and other buffers.
            _ => continue,
        };
        store.insert(name, Tensor::stored(storage, offset, dtype, &info.shape)?);
    }
    Ok(())
}

/// The tokenizer that lies in `folder`, if any.
pub(crate) fn tokenizer(folder: &Path) -> Result<Option<TokenizerData>> {
    const OVERRIDES: [&str; 4] =
        ["tokenizer_class", "legacy", "add_prefix_space", "added_tokens_decoder"];
    let options = read_config(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
    if let Some(tokenizer) = read_text(&folder.join("tokenizer.json"))? {
        let overrides =
            OVERRIDES.iter().filter_map(|&key| Some((key, options.get(key)?.clone()))).collect();
        return Ok(Some(TokenizerData::Json(TokenizerJson { tokenizer, overrides })));
    }
    let path = folder.join("tokenizer.model");
    if !path.exists() {
        return Ok(None);
    }
    let storage = Storage::map(&path)?;
    let vocabulary =
        sentencepiece::read(storage.bytes(), &options).map_err(|e| e.in_file(&path))?;
    Ok(Some(TokenizerData::Vocabulary(vocabulary)))
}

pub(crate) fn text(folder: &Path) -> Result<TextSpec> {
    let read = |name: &str| read_config(&folder.join(name)).map(Option::unwrap_or_default);
    let (config, generation) = (read("config.json")?, read("generation_config.json")?);
    let options = read("tokenizer_config.json")?;

    let mut named_tokens = BTreeMap::new();
    for (name, token) in options.values.iter().chain(&read("special_tokens_map.json")?.values) {
        let text = token.get("content").unwrap_or(token).as_str();
        if let Some(text) = text.filter(|_| name.ends_with("_token")) {
            named_tokens.insert(name.clone(), text.to_owned());
        }
    }

    // A list holds named templates, of which one is the default.
    let template = options.get("chat_template").and_then(|template| match template {
        Value::Array(all) => all.iter().find(|one| one["name"] == "default")?["template"].as_str(),
        single => single.as_str(),
    });
    let chat_template = read_text(&folder.join("chat_template.jinja"))?;

    let ids = |key: &str| {
        let value = generation.get(key).or(config.get(key));
        let all =
            value.map_or(&[][..], |v| v.as_array().map_or(std::slice::from_ref(v), |all| all));
        all.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect::<Vec<_>>()
    };
    let sampling = sampling(&generation);
    Ok(TextSpec {
        tokenizer: tokenizer(folder)?,
        chat_template: chat_template.or(template.map(str::to_owned)),
        named_tokens,
        start_token: ids("bos_token_id").first().copied(),
        end_tokens: ids("eos_token_id"),
        sampling: sampling.map_err(|e| e.in_file(&folder.join("generation_config.json")))?,
    })
}

fn sampling(generation: &Config) -> Result<SamplingDefaults> {
    let temperature = generation.parse("temperature")?.unwrap_or(1.0);
    Ok(SamplingDefaults {
        temperature: generation.flag("do_sample")?.then_some(temperature),
        top_k: generation.parse::<i64>("top_k")?.map(|k| k.max(0) as usize),
        top_p: generation.parse("top_p")?,
        min_p: generation.parse("min_p")?,
        repeat_penalty: generation.parse("repetition_penalty")?,
    })
}
