//! A checkpoint to a GGUF file that llama.cpp reads too.

use std::{collections::HashSet, io, path::Path};

use bytesize::ByteSize;
use tempfile::NamedTempFile;

use crate::{
    Activation, Checkpoint, DType, Error, ModelSpec, Precision, Result, Tensor, TextSpec, Weight,
    binding::Rotating,
    checkpoint::{Store, siblings},
    config::Config,
    error::{invalid, unsupported},
    family::Family,
    gguf::{self, writer::Entry},
};

/// Writes `checkpoint` to `path`, which holds its old contents until the new ones are complete.
///
/// The tokenizer of `text` must be a vocabulary. A matrix whose rows are not whole blocks cannot
/// be stored in a block format, and is written as f16. The work is done on all cores, in a few
/// megabytes for each, whatever the model's size.
pub fn export(
    checkpoint: &Checkpoint,
    text: &TextSpec,
    precision: Precision,
    path: &Path,
) -> Result<()> {
    let (metadata, entries) = lay_out(checkpoint, text, precision, path)?;
    let failed = Error::io("write", path);
    let partial = partial_beside(path).map_err(&failed)?;
    check_room(partial.path(), gguf::writer::file_size(&metadata, &entries) as u64)
        .map_err(&failed)?;
    gguf::writer::write((partial.as_file(), path), &metadata, &entries)?;
    partial.as_file().sync_all().map_err(&failed)?;
    partial.persist(path).map(drop).map_err(|failure| failed(failure.error))
}

/// Refuses at once what would fill the disk hours later.
fn check_room(path: &Path, needed: u64) -> io::Result<()> {
    // Some file systems cannot tell, and say that they have no size.
    let disk = fs4::statvfs(path).ok().filter(|disk| disk.total_space() > 0);
    let Some(free) = disk.map(|disk| disk.available_space()).filter(|free| *free < needed) else {
        return Ok(());
    };
    let [needed, free] = [needed, free].map(|bytes| ByteSize(bytes).display().iec());
    let problem = format!("it needs {needed}, and the disk has {free} free");
    Err(io::Error::new(io::ErrorKind::StorageFull, problem))
}

/// The size of the file that [`export`] would write, or its refusal. Call it before long work.
pub fn export_size(
    checkpoint: &Checkpoint,
    text: &TextSpec,
    precision: Precision,
    path: &Path,
) -> Result<usize> {
    let (metadata, entries) = lay_out(checkpoint, text, precision, path)?;
    partial_beside(path).map_err(Error::io("write", path))?;
    Ok(gguf::writer::file_size(&metadata, &entries))
}

fn partial_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let mut builder = tempfile::Builder::new();
    builder.prefix(".hotset-").suffix(".partial");
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder.tempfile_in(folder.unwrap_or(Path::new(".")))
}

fn lay_out(
    checkpoint: &Checkpoint,
    text: &TextSpec,
    precision: Precision,
    path: &Path,
) -> Result<(Config, Vec<Entry>)> {
    precision.check()?;
    if checkpoint.files.iter().any(|input| same_file::is_same_file(input, path).unwrap_or(false)) {
        return Err(invalid!(
            "{} is part of the model being read; name another file",
            path.display()
        ));
    }
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(invalid!("{} is not a regular file; name a .gguf file", path.display()));
    }

    let spec = &checkpoint.spec;
    let architecture = checkpoint.family.architecture;
    let architecture =
        architecture.ok_or_else(|| unsupported!("GGUF has no `{}` architecture", spec.family))?;
    let (mut metadata, options) = gguf::options::write(architecture, spec);
    check_expressible(spec, &metadata, options.clone())?;
    gguf::text::write(&mut metadata, text, spec.vocab)?;

    let mut entries = entries(checkpoint, precision)?;
    // llama.cpp has no tied form of this architecture.
    if spec.tied_head && architecture == "gptneox" {
        let embedding = entries.iter().find(|entry| entry.name == "token_embd.weight").cloned();
        entries.extend(embedding.map(|entry| Entry { name: "output.weight".into(), ..entry }));
    }
    let largest = entries.iter().filter(|entry| entry.name.starts_with("blk."));
    let largest = largest.max_by_key(|entry| entry.shape.iter().product::<usize>());
    if let Some(file_type) = largest.and_then(|entry| file_type(entry.dtype)) {
        metadata.set("general.file_type", file_type);
    }
    metadata.set("general.quantization_version", 2);
    for (name, tensor) in options.into_iter().collect::<std::collections::BTreeMap<_, _>>() {
        entries.push(Entry {
            name,
            shape: vec![tensor.cols()],
            dtype: DType::F32,
            parts: vec![tensor],
        });
    }

    Ok((metadata, entries))
}

/// llama.cpp's number for a file that is mostly of `dtype`.
fn file_type(dtype: DType) -> Option<u32> {
    let position = DType::WRITABLE.iter().position(|writable| *writable == dtype)?;
    Some([0, 1, 32, 7, 2][position])
}

/// Reads back what is about to be written, so that no option is silently lost.
fn check_expressible(spec: &ModelSpec, metadata: &Config, mut options: Store) -> Result<()> {
    let config = gguf::options::read(metadata, &mut options)?;
    let mut read = Family::of(&config)?.spec(&config)?;
    (read.family, read.tied_head) = (spec.family, spec.tied_head);
    // GGUF does not tell the two forms of GELU apart.
    let is_gelu = |activation| matches!(activation, Activation::Gelu | Activation::GeluTanh);
    if is_gelu(read.activation) && is_gelu(spec.activation) {
        read.activation = spec.activation;
    }
    let (wanted, read) = (format!("{spec:#?}"), format!("{read:#?}"));
    match wanted.lines().zip(read.lines()).find(|(wanted, read)| wanted != read) {
        Some((lost, _)) => Err(unsupported!(
            "GGUF cannot express this {} model's `{}`; run it from its checkpoint",
            spec.family,
            lost.trim_matches([' ', ',', '{', '('])
        )),
        None => Ok(()),
    }
}

fn entries(checkpoint: &Checkpoint, precision: Precision) -> Result<Vec<Entry>> {
    let weights = checkpoint.program.weights();
    let (mut entries, mut named) = (Vec::new(), HashSet::new());
    for weight in &weights {
        let binding = checkpoint.gguf_binding(weight);
        let name = binding.name_for(weight, "weight");
        if !named.insert(name.clone()) {
            continue;
        }
        let held = binding.roles.iter().flat_map(|role| siblings(&weights, weight.layer, *role));
        let held: Vec<&Weight> = held.collect();
        let parts: Vec<_> =
            held.iter().map(|w| in_gguf_order(checkpoint, w, checkpoint.tensor(w))).collect();
        let rows: usize = held.iter().map(|weight| weight.rows).sum();

        let dtype = checkpoint.gguf_dtype(weight, precision);
        if parts.iter().any(|part| part.dtype() != dtype) && !DType::WRITABLE.contains(&dtype) {
            return Err(unsupported!("the parts of `{name}` differ in type; name a dtype"));
        }
        let shape = if weight.is_vector() {
            vec![weight.cols]
        } else if binding.stacks_siblings() {
            vec![held.len(), weight.rows, weight.cols]
        } else {
            vec![rows, weight.cols]
        };
        entries.push(Entry { name, shape, dtype, parts });

        let biases = held.iter().map(|w| Some(in_gguf_order(checkpoint, w, checkpoint.bias(w)?)));
        if let Some(parts) = biases.collect::<Option<Vec<_>>>() {
            let (name, shape) = (binding.name_for(weight, "bias"), parts.iter().map(Tensor::rows));
            entries.push(Entry { name, shape: vec![shape.sum()], dtype: DType::F32, parts });
        }
    }
    Ok(entries)
}

fn in_gguf_order(checkpoint: &Checkpoint, weight: &Weight, tensor: &Tensor) -> Tensor {
    match Rotating::of(&checkpoint.spec, weight).filter(|_| !checkpoint.family.gguf_interleaves) {
        Some(rotating) => tensor.reordered(|at| rotating.interleaved_row(at)),
        None => tensor.clone(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_larger_than_the_disk_is_refused_with_both_sizes() {
        let folder = tempfile::tempdir().unwrap();
        super::check_room(folder.path(), 1).unwrap();
        let error = super::check_room(folder.path(), 1 << 60).unwrap_err().to_string();
        assert!(error.starts_with("it needs 1.0 EiB, and the disk has "), "{error}");
    }
}
