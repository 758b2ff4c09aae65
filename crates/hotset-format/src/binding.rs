//! How a file names and arranges the tensors that a program asks for.

use crate::{ModelSpec, Role, Weight};

/// One stored tensor, and the roles whose rows it holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding {
    /// Without `.weight` or `.bias`. `{l}` stands for the layer and `{e}` for the expert; a name
    /// for experts that has no `{e}` holds them all, one after another, and so does one for heads.
    /// A name that ends in `bias` is complete.
    pub name: &'static str,
    pub roles: &'static [Role],
    pub arrangement: Arrangement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrangement {
    /// The rows of each role in turn.
    Stacked,
    /// The same, stored inputs by outputs.
    Transposed,
    /// For each head, its rows of each role.
    ByHead,
    /// As `Stacked`, with only the first role stored inputs by outputs.
    FirstTransposed,
}

pub(crate) const fn bind(name: &'static str, roles: &'static [Role]) -> Binding {
    Binding { name, roles, arrangement: Arrangement::Stacked }
}

impl Binding {
    pub const fn arranged(self, arrangement: Arrangement) -> Self {
        Self { arrangement, ..self }
    }

    pub fn name_for(&self, weight: &Weight, suffix: &str) -> String {
        let name = self.name.replace("{l}", &weight.layer.to_string());
        let name = name.replace("{e}", &weight.expert.to_string());
        if suffix == "weight" && name.ends_with("bias") { name } else { format!("{name}.{suffix}") }
    }

    /// Whether it holds every expert's matrix, or every head's.
    pub fn stacks_siblings(&self) -> bool {
        use Role::*;
        matches!(self.roles[0], ExpertGate | ExpertUp | ExpertDown | KeyUp | ValueUp)
            && !self.name.contains("{e}")
    }
}

pub(crate) const QKV: &[Role] = &[Role::Query, Role::Key, Role::Value];
pub(crate) const CONVOLUTION_IN: [Role; 3] =
    [Role::ConvolutionGateIn, Role::ConvolutionGateOut, Role::ConvolutionValue];
pub(crate) const GGUF_FUSED_QKV: Binding = bind("blk.{l}.attn_qkv", QKV);

/// The names of `transformers`' Llama and its many relatives, less the `model.` before them.
pub(crate) const CHECKPOINT_NAMES: &[Binding] = &[
    bind("embed_tokens", &[Role::Embedding]),
    bind("layers.{l}.input_layernorm", &[Role::MixerNorm]),
    bind("layers.{l}.self_attn.q_proj", &[Role::Query]),
    bind("layers.{l}.self_attn.k_proj", &[Role::Key]),
    bind("layers.{l}.self_attn.v_proj", &[Role::Value]),
    bind("layers.{l}.self_attn.q_norm", &[Role::QueryNorm]),
    bind("layers.{l}.self_attn.k_norm", &[Role::KeyNorm]),
    bind("layers.{l}.self_attn.o_proj", &[Role::AttentionOut]),
    bind("layers.{l}.post_attention_layernorm", &[Role::FeedForwardNorm]),
    bind("layers.{l}.mlp.gate_proj", &[Role::Gate]),
    bind("layers.{l}.mlp.up_proj", &[Role::Up]),
    bind("layers.{l}.mlp.down_proj", &[Role::Down]),
    bind("layers.{l}.mlp.gate", &[Role::Router]),
    bind("layers.{l}.mlp.experts.{e}.gate_proj", &[Role::ExpertGate]),
    bind("layers.{l}.mlp.experts.{e}.up_proj", &[Role::ExpertUp]),
    bind("layers.{l}.mlp.experts.{e}.down_proj", &[Role::ExpertDown]),
    bind("norm", &[Role::FinalNorm]),
    bind("lm_head", &[Role::Head]),
];

/// GGUF's names. Writing takes the first binding that has a role; reading takes any.
pub(crate) const GGUF_NAMES: &[Binding] = &[
    bind("token_embd", &[Role::Embedding]),
    bind("position_embd", &[Role::Positions]),
    bind("blk.{l}.attn_norm", &[Role::MixerNorm]),
    bind("blk.{l}.attn_q", &[Role::Query]),
    bind("blk.{l}.attn_k", &[Role::Key]),
    bind("blk.{l}.attn_v", &[Role::Value]),
    GGUF_FUSED_QKV,
    bind("blk.{l}.attn_q_norm", &[Role::QueryNorm]),
    bind("blk.{l}.attn_k_norm", &[Role::KeyNorm]),
    bind("blk.{l}.attn_output", &[Role::AttentionOut]),
    bind("blk.{l}.shortconv.in_proj", &CONVOLUTION_IN),
    bind("blk.{l}.shortconv.conv", &[Role::ConvolutionTaps]),
    bind("blk.{l}.shortconv.out_proj", &[Role::ConvolutionOut]),
    bind("blk.{l}.post_attention_norm", &[Role::MixerPostNorm]),
    bind("blk.{l}.ffn_norm", &[Role::FeedForwardNorm]),
    bind("blk.{l}.ffn_gate", &[Role::Gate]),
    bind("blk.{l}.ffn_up", &[Role::Up]),
    bind("blk.{l}.ffn_down", &[Role::Down]),
    bind("blk.{l}.post_ffw_norm", &[Role::FeedForwardPostNorm]),
    bind("blk.{l}.ffn_gate_inp", &[Role::Router]),
    bind("blk.{l}.ffn_gate_exps", &[Role::ExpertGate]),
    bind("blk.{l}.ffn_up_exps", &[Role::ExpertUp]),
    bind("blk.{l}.ffn_down_exps", &[Role::ExpertDown]),
    bind("blk.{l}.ffn_gate_up_exps", &[Role::ExpertGate, Role::ExpertUp]),
    bind("blk.{l}.ffn_gate.{e}", &[Role::ExpertGate]),
    bind("blk.{l}.ffn_up.{e}", &[Role::ExpertUp]),
    bind("blk.{l}.ffn_down.{e}", &[Role::ExpertDown]),
    bind("output_norm", &[Role::FinalNorm]),
    bind("output", &[Role::Head]),
];

/// Which rows of a weight rotate: `dims` of each head, from `first` on.
#[derive(Clone, Copy)]
pub(crate) struct Rotating {
    head_dim: usize,
    first: usize,
    dims: usize,
}

impl Rotating {
    pub fn of(spec: &ModelSpec, weight: &Weight) -> Option<Self> {
        let dims = spec.ropes.first()?.dims;
        let (head_dim, first) = match (weight.role, spec.latent) {
            (Role::Query | Role::QueryUp, Some(sizes)) => (sizes.query_dim(), sizes.plain_dim),
            (Role::Latent, Some(sizes)) => (weight.rows, sizes.rank),
            (Role::Query | Role::Key | Role::QueryNorm | Role::KeyNorm, _) => (spec.head_dim, 0),
            _ => return None,
        };
        Some(Self { head_dim, first, dims })
    }

    /// Where `row` goes when pairs that rotate together are made adjacent.
    pub fn interleaved_row(self, row: usize) -> usize {
        self.moved(row, |element, half| 2 * (element % half) + element / half)
    }

    /// The inverse of [`Self::interleaved_row`].
    pub fn split_row(self, row: usize) -> usize {
        self.moved(row, |element, half| element % 2 * half + element / 2)
    }

    fn moved(self, row: usize, to: impl Fn(usize, usize) -> usize) -> usize {
        let element = (row % self.head_dim).checked_sub(self.first).filter(|at| *at < self.dims);
        element.map_or(row, |element| row - element + to(element, self.dims / 2))
    }
}
