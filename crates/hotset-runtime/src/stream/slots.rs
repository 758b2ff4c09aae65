//! Which experts a tier keeps: those that tokens have lately used the most.

/// The tokens after which a use counts half.
const HALF_LIFE: f32 = 24.0;

/// Experts are used in waves. Workers can be a wave apart, so an expert stays in its slot through
/// the wave that asks for it and the next.
pub(crate) struct Slots {
    /// The unit in each slot, and the last wave that asked for it.
    held: Vec<Option<(usize, u64)>>,
    /// By unit.
    slot_of: Vec<Option<usize>>,
    scores: Vec<f32>,
    /// What a use adds to a score. It grows, which is cheaper than having every score fade.
    worth: f32,
    /// The share of that which counts in this pass.
    share: f32,
    wave: u64,
}

impl Slots {
    /// For units below `units`, with no slots yet.
    pub fn new(units: usize) -> Self {
        let (held, scores) = (Vec::with_capacity(units), vec![0.0; units]);
        Self { held, slot_of: vec![None; units], scores, worth: 1.0, share: 1.0, wave: 0 }
    }

    /// The most experts in a wave, or in a guess: two waves and a guess must fit.
    pub fn wave_len(&self) -> usize {
        (self.held.len() / 3).clamp(1, u128::BITS as usize)
    }

    /// Has `count` slots from now on, and gives the units that lose theirs to `evicted`.
    pub fn resize(&mut self, count: usize, mut evicted: impl FnMut(usize)) {
        for (unit, _) in self.held.drain(count.min(self.held.len())..).flatten() {
            self.slot_of[unit] = None;
            evicted(unit);
        }
        self.held.resize(count, None);
    }

    /// Lets the scores fade, as `tokens` are about to be computed.
    pub fn age(&mut self, tokens: usize) {
        // A long prompt says less about the next token than its length suggests.
        self.worth *= ((tokens as f32).min(HALF_LIFE) / HALF_LIFE).exp2();
        self.share = (tokens.max(1) as f32).sqrt().recip();
        if self.worth > 1e20 {
            self.scores.iter_mut().for_each(|score| *score /= self.worth);
            self.worth = 1.0;
        }
        // No worker is still in an earlier pass.
        self.wave += 1;
    }

    pub fn next_wave(&mut self) {
        self.wave += 1;
    }

    /// Counts `uses` of `unit`, holds it through this wave, and says whether it has a slot.
    pub fn touch(&mut self, unit: usize, uses: usize) -> bool {
        self.scores[unit] += uses as f32 * self.share * self.worth;
        self.slot_of[unit].inspect(|&slot| self.held[slot] = Some((unit, self.wave))).is_some()
    }

    pub fn slot_of(&self, unit: usize) -> Option<usize> {
        self.slot_of[unit]
    }

    /// Gives `unit` the least useful slot whose unit is not `busy`. Returns it, and that unit.
    pub fn claim(
        &mut self,
        unit: usize,
        busy: impl Fn(usize) -> bool,
    ) -> Option<(usize, Option<usize>)> {
        let value = |(slot, held): (usize, &Option<(usize, u64)>)| match *held {
            None => Some((-1.0, slot)),
            Some((unit, wave)) => {
                (wave + 1 < self.wave && !busy(unit)).then(|| (self.scores[unit], slot))
            }
        };
        let free = self.held.iter().enumerate().filter_map(value);
        let (_, slot) = free.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let evicted = self.held[slot].replace((unit, self.wave)).map(|held| held.0);
        evicted.inspect(|&unit| self.slot_of[unit] = None);
        self.slot_of[unit] = Some(slot);
        Some((slot, evicted))
    }

    pub fn free(&mut self, unit: usize) {
        self.slot_of[unit].take().inspect(|&slot| self.held[slot] = None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_used_goes_first_but_never_within_a_wave_of_its_use() {
        let mut slots = Slots::new(9);
        slots.resize(3, |_| ());
        for (unit, uses) in [(0, 3), (1, 1), (2, 2)] {
            assert!(!slots.touch(unit, uses));
            assert_eq!(slots.claim(unit, |_| false), Some((unit, None)));
        }
        slots.next_wave();
        assert_eq!(slots.claim(3, |_| false), None);
        slots.next_wave();
        assert_eq!(slots.claim(3, |unit| unit == 1), Some((2, Some(2))));
        assert_eq!(slots.claim(4, |_| false), Some((1, Some(1))));
        assert_eq!((slots.slot_of(0), slots.slot_of(1)), (Some(0), None));
    }

    #[test]
    fn old_uses_fade() {
        let mut slots = Slots::new(3);
        slots.resize(2, |_| ());
        for (unit, uses) in [(0, 50), (1, 1)] {
            (0..3000).for_each(|_| slots.age(1));
            slots.touch(unit, uses);
            slots.claim(unit, |_| false);
        }
        (0..2).for_each(|_| slots.age(1));
        assert_eq!(slots.claim(2, |_| false), Some((0, Some(0))));
    }
}
