//! From a spec to its steps.

use crate::{
    Attention, Convolution, Experts, FeedForward, Input, Latent, LatentProjections, Mixer,
    ModelSpec, Program, Project, Projections, Role, Step, Up, Weight, binding::CONVOLUTION_IN,
};

impl ModelSpec {
    /// Lowers the spec into steps.
    pub fn lower(&self) -> Program {
        let weight = |role, rows, cols| Weight { layer: 0, role, expert: 0, rows, cols };
        let mut steps = Vec::new();
        for layer in 0..self.layers.len() {
            let [mixer, mixed] = self.lower_mixer(layer);
            let mut rest = self.lower_feed_forward(layer);
            rest.insert(usize::from(self.parallel_residual), mixed);
            steps.push(mixer);
            steps.extend(rest);
        }
        let embedding = weight(Role::Embedding, self.vocab, self.width);
        let positions = weight(Role::Positions, self.context, self.width);
        Program {
            embedding,
            positions: self.learned_positions.then_some(positions),
            steps,
            final_norm: weight(Role::FinalNorm, 1, self.width),
            head: if self.tied_head { embedding } else { Weight { role: Role::Head, ..embedding } },
        }
    }

    fn lower_mixer(&self, layer: usize) -> [Step; 2] {
        let weight = |role, rows, cols| Weight { layer, role, expert: 0, rows, cols };
        let (width, mixer) = (self.width, self.layers[layer].mixer);
        let same_kind = |other: &&crate::Layer| {
            std::mem::discriminant(&other.mixer) == std::mem::discriminant(&mixer)
        };
        let slot = self.layers[..layer].iter().filter(same_kind).count();
        let norm = weight(Role::MixerNorm, 1, width);
        let (step, matrix) = match mixer {
            Mixer::Attention { window, rope } => {
                let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
                let direct = [(Role::Query, queries), (Role::Key, keys), (Role::Value, keys)]
                    .map(|(role, rows)| weight(role, rows, width));
                let (projections, mixed) = match self.latent {
                    Some(sizes) => (self.lower_latent(layer, sizes), self.heads * sizes.value_dim),
                    None => (Projections::Direct(direct), queries),
                };
                let head_norms =
                    [Role::QueryNorm, Role::KeyNorm].map(|r| weight(r, 1, self.head_dim));
                let head_norms = self.head_norms.then_some(head_norms);
                let step = Attention { norm, projections, head_norms, rope, window, slot };
                (Step::Attention(step), weight(Role::AttentionOut, width, mixed))
            }
            Mixer::Convolution { taps } => {
                let projections = CONVOLUTION_IN.map(|role| weight(role, width, width));
                let taps = weight(Role::ConvolutionTaps, width, taps);
                let step = Convolution { norm, projections, taps, slot };
                (Step::Convolution(step), weight(Role::ConvolutionOut, width, width))
            }
        };
        let post_norm = self.post_norms.then(|| weight(Role::MixerPostNorm, 1, width));
        [step, Step::Project(Project { input: Input::Mixed, matrix, post_norm })]
    }

    fn lower_latent(&self, layer: usize, sizes: Latent) -> Projections {
        let weight = |role, rows, cols| Weight { layer, role, expert: 0, rows, cols };
        let for_each_head =
            |first| (0..self.heads).map(|expert| Weight { expert, ..first }).collect();
        let queries = self.heads * sizes.query_dim();
        Projections::Latent(LatentProjections {
            query: match sizes.query_rank {
                Some(rank) => weight(Role::QueryDown, rank, self.width),
                None => weight(Role::Query, queries, self.width),
            },
            latent: weight(Role::Latent, sizes.rank + sizes.rotary_dim, self.width),
            latent_norm: weight(Role::LatentNorm, 1, sizes.rank),
            query_up: sizes.query_rank.map(|rank| {
                (weight(Role::QueryDownNorm, 1, rank), weight(Role::QueryUp, queries, rank))
            }),
            keys: for_each_head(weight(Role::KeyUp, sizes.rank, sizes.plain_dim)),
            values: for_each_head(weight(Role::ValueUp, sizes.value_dim, sizes.rank)),
        })
    }

    fn lower_feed_forward(&self, layer: usize) -> Vec<Step> {
        let weight = |role, rows, cols| Weight { layer, role, expert: 0, rows, cols };
        let (width, norm) = (self.width, weight(Role::FeedForwardNorm, 1, self.width));
        let network = |[gate, up, down]: [Role; 3], hidden| {
            let gate = self.gated.then(|| weight(gate, hidden, width));
            let down = Project {
                input: Input::Hidden,
                matrix: weight(down, width, hidden),
                post_norm: self.post_norms.then(|| weight(Role::FeedForwardPostNorm, 1, width)),
            };
            [Step::Up(Up { norm, gate, up: weight(up, hidden, width) }), Step::Project(down)]
        };
        match self.layers[layer].feed_forward {
            FeedForward::Dense { hidden } => {
                network([Role::Gate, Role::Up, Role::Down], hidden).into()
            }
            FeedForward::Experts { hidden, count, active, routing, biased, shared } => {
                let matrices = [
                    weight(Role::ExpertGate, hidden, width),
                    weight(Role::ExpertUp, hidden, width),
                    weight(Role::ExpertDown, width, hidden),
                ];
                let experts = (0..count).map(|expert| matrices.map(|m| Weight { expert, ..m }));
                let (experts, router) = (experts.collect(), weight(Role::Router, count, width));
                let bias = biased.then(|| weight(Role::RouterBias, 1, count));
                let routed =
                    Step::Experts(Experts { norm, router, experts, active, routing, bias });
                let Some(hidden) = shared else { return vec![routed] };
                // Both read the residual before either adds to it.
                let [up, down] =
                    network([Role::SharedGate, Role::SharedUp, Role::SharedDown], hidden);
                vec![up, routed, down]
            }
        }
    }
}
