//! The file from which a killed run carries on. It is deleted when the model is written.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use candle_core::{Device::Cpu, Tensor, safetensors};
use hotset_format::Weight;

use crate::{Error, Point, Result, optimizer::Parameter};

pub(crate) struct State {
    /// Of the corpus and the settings.
    pub fingerprint: u64,
    /// The text of a `tokenizer.json`.
    pub tokenizer: String,
    pub step: usize,
    pub curve: Vec<Point>,
    pub parameters: BTreeMap<Weight, Parameter>,
}

fn name(weight: &Weight, part: &str) -> String {
    format!("{}.{:?}.{part}", weight.layer, weight.role)
}

impl State {
    pub fn save(&self, path: &Path) -> Result<()> {
        let curve: Vec<_> =
            self.curve.iter().map(|point| (point.step, point.training, point.validation)).collect();
        let notes =
            serde_json::json!((self.fingerprint, &self.tokenizer, self.step, curve)).to_string();
        let mut tensors =
            HashMap::from([("notes".to_owned(), Tensor::new(notes.as_bytes(), &Cpu)?)]);
        for (weight, Parameter { value, mean, mean_square }) in &self.parameters {
            let parts = [("value", value), ("mean", mean), ("mean_square", mean_square)];
            tensors.extend(parts.map(|(part, tensor)| (name(weight, part), tensor.clone())));
        }
        let folder = std::path::absolute(path).map_err(Error::io(path))?.with_file_name("");
        let partial = tempfile::Builder::new()
            .prefix(".hotset-")
            .tempfile_in(folder)
            .map_err(Error::io(path))?;
        safetensors::save(&tensors, partial.path())?;
        let synced = std::fs::File::options()
            .write(true)
            .open(partial.path())
            .and_then(|file| file.sync_all());
        synced
            .and_then(|()| partial.into_temp_path().persist(path).map_err(|failure| failure.error))
            .map_err(Error::io(path))
    }

    pub fn load(
        path: &Path,
        fingerprint: u64,
        weights: impl Iterator<Item = Weight>,
    ) -> Result<Self> {
        let unusable =
            |why: &str| Error::Invalid(format!("{} {why} delete it to start over", path.display()));
        let damaged = || unusable("is damaged;");
        let mut tensors = safetensors::load(path, &Cpu).map_err(|_| damaged())?;
        let notes = tensors.remove("notes").ok_or_else(damaged)?.to_vec1()?;
        let (own, tokenizer, step, curve): (u64, _, _, Vec<_>) =
            serde_json::from_slice(&notes).map_err(|_| damaged())?;
        if own != fingerprint {
            return Err(unusable(
                "is of another corpus, size, seed or number of steps; give the same ones, or",
            ));
        }
        let parameter = |weight: Weight| {
            let mut part = |part| tensors.remove(&name(&weight, part)).ok_or_else(damaged);
            Ok((
                weight,
                Parameter {
                    value: part("value")?,
                    mean: part("mean")?,
                    mean_square: part("mean_square")?,
                },
            ))
        };
        let curve = curve
            .into_iter()
            .map(|(step, training, validation)| Point { step, training, validation })
            .collect();
        Ok(Self {
            fingerprint,
            tokenizer,
            step,
            curve,
            parameters: weights.map(parameter).collect::<Result<_>>()?,
        })
    }
}
