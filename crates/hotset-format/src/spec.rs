//! What a model computes, whatever its family.

use crate::{Result, Rope, config::Config, family::Family};

/// The shape and the maths of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    /// The `model_type` of its family.
    pub family: &'static str,
    /// Rows of the embedding and the head.
    pub vocab: usize,
    /// Elements of the residual stream.
    pub width: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads; a divisor of `heads`.
    pub kv_heads: usize,
    /// Elements in a head.
    pub head_dim: usize,
    /// Present where keys and values are expanded from a latent. There is then one KV head, which
    /// holds the rotating part of the key and then the latent.
    pub latent: Option<Latent>,
    /// The kind of every norm.
    pub norm: NormKind,
    /// What each norm adds to the variance.
    pub norm_epsilon: f32,
    /// The feed-forward's nonlinearity.
    pub activation: Activation,
    /// Whether the feed-forward multiplies its activation by a second projection.
    pub gated: bool,
    /// Whether a learned vector for each position is added to the embedding.
    pub learned_positions: bool,
    /// Whether the mixer and the feed-forward both read the layer's input.
    pub parallel_residual: bool,
    /// Whether the mixer's and the feed-forward's outputs are normalized too.
    pub post_norms: bool,
    /// Whether each query and key head is normalized.
    pub head_norms: bool,
    /// Whether the embedding serves as the head.
    pub tied_head: bool,
    /// Multiplies the embedding.
    pub embedding_scale: f32,
    /// Multiplies what each mixer and feed-forward adds to the residual.
    pub residual_scale: f32,
    /// Multiplies attention scores.
    pub attention_scale: f32,
    /// Divides the logits.
    pub logit_divisor: f32,
    /// The rotary embeddings that layers refer to.
    pub ropes: Vec<Rope>,
    /// The layers in order.
    pub layers: Vec<Layer>,
}

/// The sizes of latent attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latent {
    /// Elements of the latent.
    pub rank: usize,
    /// Elements that the queries are squeezed through, if they are.
    pub query_rank: Option<usize>,
    /// Elements of a query head that meet the latent.
    pub plain_dim: usize,
    /// Elements of a query head that rotate. They follow the plain ones.
    pub rotary_dim: usize,
    /// Elements that a head gives.
    pub value_dim: usize,
}

impl Latent {
    /// What the norms within latent attention add to the mean square, whatever the others do.
    pub const NORM_EPSILON: f32 = 1e-6;

    /// Elements of a query head as it is projected.
    pub fn query_dim(&self) -> usize {
        self.plain_dim + self.rotary_dim
    }
}

/// How a vector is normalized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// By its root mean square.
    Rms,
    /// By its mean and deviation.
    Layer,
}

/// A feed-forward's nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU through the error function.
    Gelu,
    /// GELU through its tanh approximation.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
}

/// One layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    /// What mixes positions.
    pub mixer: Mixer,
    /// What works on each position alone.
    pub feed_forward: FeedForward,
}

/// The part of a layer that mixes positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Causal attention.
    Attention {
        /// How many positions a query sees, its own included; `None` for all.
        window: Option<usize>,
        /// Index into [`ModelSpec::ropes`].
        rope: Option<usize>,
    },
    /// A gated causal convolution of each channel.
    Convolution {
        /// The length of its kernel.
        taps: usize,
    },
}

/// The part of a layer that works on each position alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForward {
    /// One network.
    Dense {
        /// Its inner width.
        hidden: usize,
    },
    /// A weighted sum of the few networks that a router picks.
    Experts {
        /// Each one's inner width.
        hidden: usize,
        /// How many there are.
        count: usize,
        /// How many a token uses.
        active: usize,
        /// How they are chosen and weighted.
        routing: Routing,
        /// Whether a learned bias is added to the scores that choose them.
        biased: bool,
        /// The inner width of a further network that every token uses.
        shared: Option<usize>,
    },
}

/// From a router's logits to experts and their weights. The logits become scores. The experts with
/// the best scores, after any bias and within the kept groups, are chosen; the first wins a tie.
/// Each one's weight is its score without the bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// How logits become scores.
    pub scoring: Scoring,
    /// Limits the choice to some groups.
    pub groups: Option<Groups>,
    /// Whether the chosen weights are scaled to sum to one.
    pub renormalize: bool,
    /// Multiplies the weights after that.
    pub scale: f32,
}

impl Routing {
    /// Added to the sum that weights are divided by, since sigmoids can all be zero.
    pub const EPSILON: f32 = 1e-20;

    /// The best experts under a softmax.
    pub(crate) fn greedy(renormalize: bool) -> Self {
        Self { scoring: Scoring::Softmax, groups: None, renormalize, scale: 1.0 }
    }
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Over all the experts.
    Softmax,
    /// Of each alone.
    Sigmoid,
}

/// Equal runs of experts, of which a token may use only the best few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    /// How many there are.
    pub count: usize,
    /// How many a token may use.
    pub kept: usize,
    /// A group ranks by the sum of this many of its best scores, bias included: one or two.
    pub ranked_by: usize,
}

impl ModelSpec {
    /// Reads the text of a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        let config = Config::from_json(json)?;
        Family::of(&config)?.spec(&config)
    }

    /// Gives attention layer `index` the window that `window` returns.
    pub(crate) fn set_windows(&mut self, window: impl Fn(usize) -> Option<usize>) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Mixer::Attention { window: own, .. } = &mut layer.mixer {
                *own = window(index);
            }
        }
    }
}
