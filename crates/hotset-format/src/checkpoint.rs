//! A spec together with the tensors that its program names.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use crate::{
    DType, ModelSpec, Program, Result, Role, Tensor, Weight,
    binding::{Arrangement, Binding, Rotating},
    config::Config,
    error::{invalid, unsupported},
    family::Family,
};

/// The types to run or export a model in. `None` keeps a checkpoint's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Precision {
    /// For the layers' matrices.
    pub dtype: Option<DType>,
    /// For the head and the embedding. The head is fragile, so where `dtype` is a block format
    /// this defaults to 16 bits.
    pub head_dtype: Option<DType>,
}

impl Precision {
    /// Refuses types that can be read but not converted to.
    pub fn check(self) -> Result<()> {
        let named = [self.dtype, self.head_dtype].into_iter().flatten();
        match named.into_iter().find(|dtype| !DType::WRITABLE.contains(dtype)) {
            Some(dtype) => Err(DType::not_writable(dtype)),
            None => Ok(()),
        }
    }

    /// The type that `weight` takes, given the one that it is stored in.
    pub fn dtype_of(self, weight: &Weight, stored: DType) -> DType {
        match weight.role {
            _ if weight.is_vector() => DType::F32,
            Role::Router | Role::ConvolutionTaps | Role::Positions => DType::F32,
            Role::Embedding | Role::Head => self.head_dtype.unwrap_or(match self.dtype {
                Some(float) if float.block_len() == 1 => float,
                Some(_) if stored == DType::F32 => DType::F16,
                _ => stored,
            }),
            _ => self.dtype.unwrap_or(stored),
        }
    }
}

/// A model whose every tensor has been found, and has the right shape.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) family: &'static Family,
    pub(crate) spec: ModelSpec,
    pub(crate) program: Program,
    pub(crate) tensors: HashMap<Weight, Tensor>,
    /// Each as a column.
    pub(crate) biases: HashMap<Weight, Tensor>,
    pub(crate) files: Vec<PathBuf>,
}

/// Every tensor of a model's files, by its stored name.
pub(crate) type Store = HashMap<String, Tensor>;

impl Checkpoint {
    pub(crate) fn new(config: &Config, store: &Store, files: Vec<PathBuf>) -> Result<Self> {
        let family = Family::of(config)?;
        let mut spec = family.spec(config)?;
        let gguf = config.from_gguf;
        let interleaved =
            if gguf { family.gguf_interleaves } else { (family.interleaves)(config)? };
        let mut finder = Finder { family, gguf, interleaved, store, used: HashSet::new() };
        let head = Weight { role: Role::Head, ..spec.lower().embedding };
        spec.tied_head = (spec.tied_head || finder.gguf) && finder.binding(&head).is_err();

        let program = spec.lower();
        let weights = program.weights();
        let (mut tensors, mut biases) = (HashMap::new(), HashMap::new());
        for weight in &weights {
            let binding = finder.binding(weight)?;
            let mut take = |suffix| finder.take(&spec, &weights, weight, binding, suffix);
            tensors.extend(take("weight")?.map(|tensor| (*weight, tensor)));
            biases.extend(take("bias")?.map(|tensor| (*weight, tensor)));
        }

        // `transformers` ignores leftovers, which are buffers. In GGUF they are parts of the model.
        let leftover = |name: &&String| !finder.used.contains(name.as_str());
        if let Some(name) = store.keys().filter(leftover).min().filter(|_| finder.gguf) {
            return Err(unsupported!("the tensor `{name}` is for a feature that is not supported"));
        }
        let first_expert = |weight: &Weight| tensors[&Weight { expert: 0, ..*weight }].dtype();
        if let Some(weight) = weights.iter().find(|w| tensors[w].dtype() != first_expert(w)) {
            return Err(unsupported!("the experts of layer {} differ in type", weight.layer));
        }
        Ok(Self { family, spec, program, tensors, biases, files })
    }

    /// What the model computes.
    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// The files that it is read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The spec as steps.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The values of a weight of [`Self::program`].
    pub fn tensor(&self, weight: &Weight) -> &Tensor {
        &self.tensors[weight]
    }

    /// Replaces those values with others of the same shape, in any type.
    pub fn set(&mut self, weight: &Weight, tensor: Tensor) {
        assert_eq!((tensor.rows(), tensor.cols()), (weight.rows, weight.cols));
        self.tensors.insert(*weight, tensor);
    }

    /// The GGUF tensor that holds `weight`. Weights that share one must share a type.
    pub fn gguf_name(&self, weight: &Weight) -> String {
        self.gguf_binding(weight).name_for(weight, "weight")
    }

    pub(crate) fn gguf_binding(&self, weight: &Weight) -> &'static Binding {
        let binding =
            self.family.bindings(true).find(|binding| binding.roles.contains(&weight.role));
        binding.expect("GGUF names every role")
    }

    /// Its bias, if it has one, with a row for each output.
    pub fn bias(&self, weight: &Weight) -> Option<&Tensor> {
        self.biases.get(weight)
    }

    /// The type that it takes under `precision`.
    pub fn dtype(&self, weight: &Weight, precision: Precision) -> DType {
        precision.dtype_of(weight, self.tensor(weight).dtype())
    }

    /// The same in a GGUF, where rows that are not whole blocks are f16.
    pub fn gguf_dtype(&self, weight: &Weight, precision: Precision) -> DType {
        Some(self.dtype(weight, precision))
            .filter(|dtype| weight.cols.is_multiple_of(dtype.block_len()))
            .unwrap_or(DType::F16)
    }

    /// How many values the model has, a tied head counted once.
    pub fn parameters(&self) -> usize {
        self.tensors.values().chain(self.biases.values()).map(|t| t.rows() * t.cols()).sum()
    }
}

fn takes_bias(spec: &ModelSpec, weight: &Weight) -> bool {
    match weight.role {
        _ if weight.is_norm() => spec.norm == crate::NormKind::Layer,
        Role::Embedding | Role::Positions | Role::Head | Role::ConvolutionTaps => false,
        Role::KeyUp | Role::ValueUp | Role::RouterBias => false,
        _ => true,
    }
}

struct Finder<'a> {
    family: &'static Family,
    gguf: bool,
    /// Whether the file has the elements that rotate together side by side.
    interleaved: bool,
    store: &'a Store,
    used: HashSet<&'a str>,
}

impl<'a> Finder<'a> {
    fn stored(&self, name: &str) -> Option<(&'a String, &'a Tensor)> {
        let prefixed = || self.store.get_key_value(&format!("{}{name}", self.family.prefix));
        self.store.get_key_value(name).or_else(prefixed)
    }

    fn binding(&self, weight: &Weight) -> Result<&'static Binding> {
        let name = |binding: &Binding| binding.name_for(weight, "weight");
        let mut bindings =
            self.family.bindings(self.gguf).filter(|b| b.roles.contains(&weight.role));
        let usual = bindings.clone().next();
        bindings.find(|binding| self.stored(&name(binding)).is_some()).ok_or_else(|| {
            invalid!("the tensor `{}` is missing", usual.map(name).unwrap_or_default())
        })
    }

    /// Cuts `weight`, or its bias, out of the stored tensor that `binding` names.
    fn take(
        &mut self,
        spec: &ModelSpec,
        sorted_weights: &[Weight],
        weight: &Weight,
        binding: &Binding,
        suffix: &str,
    ) -> Result<Option<Tensor>> {
        let Some((name, stored)) = self.stored(&binding.name_for(weight, suffix)) else {
            return Ok(None);
        };
        self.used.insert(name);
        let is_bias = suffix == "bias";
        if (is_bias || weight.is_vector()) && stored.dtype().block_len() > 1 {
            return Err(unsupported!("`{name}` must be stored as floats, not {}", stored.dtype()));
        }
        if is_bias && !takes_bias(spec, weight) {
            return Err(unsupported!("a bias on {:?} is not supported", weight.role));
        }
        // Their rows are read one at a time, where they lie.
        let is_table = matches!(weight.role, Role::Embedding | Role::Positions | Role::Head);
        if is_table && stored.is_scaled() {
            return Err(unsupported!("`{name}` must be stored in 16 or 32 bits, not FP8"));
        }
        let stored = match binding.arrangement {
            _ if is_bias => stored.as_column(),
            Arrangement::Transposed => stored.transposed(),
            _ => stored.clone(),
        };

        let is_flipped = |w: &Weight| {
            binding.arrangement == Arrangement::FirstTransposed && w.role == binding.roles[0]
        };
        let outputs =
            |w: &Weight| if is_bias && w.is_norm() || is_flipped(w) { w.cols } else { w.rows };
        let inputs = if is_flipped(weight) { weight.rows } else { weight.cols };
        let siblings = |role| siblings(sorted_weights, weight.layer, role);
        let rows_of = |role: &Role| siblings(*role).first().map_or(outputs(weight), outputs);
        let before: usize =
            binding.roles.iter().take_while(|role| **role != weight.role).map(rows_of).sum();
        let together: usize = binding.roles.iter().map(rows_of).sum();
        let (experts, expert) = match binding.stacks_siblings() {
            true => (siblings(weight.role).len(), weight.expert),
            false => (1, 0),
        };
        let expected = (experts * together, if is_bias { 1 } else { inputs });
        if (stored.rows(), stored.cols()) != expected {
            let ((rows, cols), found) = (expected, (stored.rows(), stored.cols()));
            return Err(invalid!(
                "`{name}` has {} x {} values, but the config calls for {rows} x {cols}",
                found.0,
                found.1
            ));
        }

        let (first, rows) = (expert * together + before, outputs(weight));
        let tensor = if binding.arrangement == Arrangement::ByHead {
            let (stride, offset) = (together / spec.kv_heads, before / spec.kv_heads);
            let own = rows / spec.kv_heads;
            stored.select((0..rows).map(|row| row / own * stride + offset + row % own))
        } else if is_flipped(weight) {
            stored.slice(first..first + rows).transposed()
        } else {
            stored.slice(first..first + rows)
        };
        let tensor = match Rotating::of(spec, weight).filter(|_| !self.interleaved) {
            Some(rotating) => tensor.reordered(|at| rotating.split_row(at)),
            None => tensor,
        };
        let offset_norm =
            weight.is_norm() && !is_bias && !self.gguf && self.family.norm_offset != 0.0;
        Ok(Some(if offset_norm {
            let values = tensor.to_values().into_iter().map(|x| x + self.family.norm_offset);
            Tensor::from_values(weight.cols, &values.collect::<Vec<_>>())
        } else {
            tensor
        }))
    }
}

/// The weights of one role in one layer: one for each expert or head, or else one or none.
pub(crate) fn siblings(sorted_weights: &[Weight], layer: usize, role: Role) -> &[Weight] {
    let start = sorted_weights.partition_point(|w| (w.layer, w.role) < (layer, role));
    let end = sorted_weights.partition_point(|w| (w.layer, w.role) <= (layer, role));
    &sorted_weights[start..end]
}
