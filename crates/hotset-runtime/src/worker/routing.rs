//! Choosing each row's experts from a router's logits.

use hotset_format::Experts;

use super::{Array, Worker};

impl Worker<'_, '_> {
    /// Fills `routes`, in order of expert, which is the order in which a row's results are added.
    pub(super) fn route(&mut self, step: &Experts<usize, usize>) {
        let s = &mut *self.s;
        s.routes.clear();
        let rows = s.arrays[Array::Projected].chunks_exact_mut(3 * s.strides.projection);
        for (row, logits) in rows.take(s.rows.len()).enumerate() {
            let (weights, first) = (&mut logits[..step.experts.len()], s.routes.len());
            let mut total = self.kernels.exponentiate(weights, 1.0);
            for _ in 0..step.active {
                // With NaN among the weights there may be no best; the logits will say so.
                let taken =
                    |expert: &usize| s.routes[first..].iter().any(|route| route.0 == *expert);
                let expert = self.kernels.argmax(weights).filter(|expert| !taken(expert));
                let expert = expert
                    .or_else(|| (0..weights.len()).find(|expert| !taken(expert)))
                    .unwrap_or(0);
                s.routes.push((expert, row, std::mem::replace(&mut weights[expert], -1.0)));
            }
            if step.renormalize {
                total = s.routes[first..].iter().map(|route| route.2).sum();
            }
            s.routes[first..].iter_mut().for_each(|route| route.2 /= total);
        }
        s.routes.sort_unstable_by_key(|&(expert, row, _)| (expert, row));
    }
}
