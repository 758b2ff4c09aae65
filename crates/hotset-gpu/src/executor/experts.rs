//! The mixture-of-experts step. Each choice of an expert keeps its own result until all are added,
//! so the experts may come in any number of waves, in any order.

use hotset_format::{Experts, Scoring};

use super::{
    Executor, Matrix, Vector,
    products::{Stack, place},
};
use crate::{
    Result, Weights,
    parameters::{NONE, Product, Routing},
    pipelines::Shader,
};

type Step = Experts<Matrix, Vector>;

impl Executor {
    pub(super) fn route(&mut self, step: &Step, router: &Weights) {
        self.encode_residual(step.norm);
        self.multiply_all(&[step.router], router, self.areas.projected, self.plain());
        self.routing(step, "choose", [self.rows, 1]);
        if self.goes_by_expert(step) {
            self.routing(step, "list", [self.groups(step.experts.len()), 1]);
        }
    }

    /// With few rows, each choice reads its expert for itself.
    fn goes_by_expert(&self, step: &Step) -> bool {
        self.rows > 2 && self.rows * step.active > step.experts.len()
    }

    /// Waits for the experts that the rows have chosen, and counts each one's rows in `uses`.
    pub fn count_choices(&mut self, step: &Step, uses: &mut Vec<usize>) -> Result<()> {
        let start = self.areas.choices as usize;
        uses.clear();
        uses.resize(step.experts.len(), 0);
        self.commands.read(
            &self.work.0,
            std::iter::once(start..start + self.rows * step.active),
            |choices| {
                choices.iter().for_each(|&expert| {
                    uses.get_mut(expert as usize).into_iter().for_each(|uses| *uses += 1)
                });
            },
        )
    }

    /// Computes the chosen experts that are in `weights`, which has `count` slots of `bytes`. The
    /// first expert's matrices give the places within a slot. Without a table of each expert's slot,
    /// all are there in order.
    pub fn apply_experts(
        &mut self,
        step: &Step,
        (weights, count, bytes): (&Weights, usize, usize),
        slots: Option<&[Option<usize>]>,
    ) -> Result<()> {
        let (choices, [gate, up, down]) = (self.rows * step.active, step.experts[0]);
        if let Some(slots) = slots {
            self.write(self.areas.slots, &slots.iter().copied().map(place).collect::<Vec<_>>())?;
            // An earlier wave has put other rows in their place.
            self.encode_residual(step.norm);
        }
        let (depth, product) = match self.goes_by_expert(step) {
            true => {
                (step.experts.len(), Product { mode: 2, lists: self.areas.lists, ..self.plain() })
            }
            false => {
                (choices, Product { mode: 1, lists: self.areas.choices, tokens: 1, ..self.plain() })
            }
        };
        let product = Product { slots: slots.map_or(NONE, |_| self.areas.slots), ..product };
        let (stack, routed) =
            ((weights, Stack { count, bytes, depth, rounded: true }), self.areas.routed);
        self.multiply_stacks(
            &[gate, up],
            stack,
            routed,
            Product { shared_by: step.active as u32, ..product },
        );
        self.transform(self.activated(routed, down.cols), choices);
        self.multiply_stacks(&[down], stack, self.areas.results, product);
        Ok(())
    }

    /// Adds the results to the residual, once every chosen expert has been applied.
    pub fn add_experts(&mut self, step: &Step) {
        self.routing(step, "add", [self.groups(self.spec.width), self.rows]);
    }

    fn routing(&mut self, step: &Step, entry: &'static str, [x, y]: [usize; 2]) {
        let (areas, own, experts) = (&self.areas, step.routing, step.experts.len());
        let [groups, kept_groups, ranked_by] = own.groups.map_or([1; 3], |groups| {
            [groups.count, groups.kept, groups.ranked_by].map(|count| count as u32)
        });
        let routing = Routing {
            logits: areas.projected.start,
            stride: areas.projected.stride,
            rows: self.rows as u32,
            experts: experts as u32,
            chosen: step.active as u32,
            sigmoid: u32::from(own.scoring == Scoring::Sigmoid),
            bias: place(step.bias.map(|bias| bias.values)),
            renormalize: u32::from(own.renormalize),
            scale: own.scale * self.spec.residual_scale,
            choices: areas.choices,
            shares: areas.shares,
            lists: areas.lists,
            results: areas.results.start,
            residual: areas.residual.start,
            width: areas.residual.stride,
            groups,
            kept_groups,
            ranked_by,
            ..Routing::default()
        };
        self.commands.dispatch(
            Shader::Routing { experts, entry },
            routing,
            &[&self.common],
            [x, y, 1],
        );
    }
}
