//! The streamer's books: where each unit is, and what is to be read next. Nothing here waits.

use std::{collections::VecDeque, ops::Range};

use hotset_plan::{Split, Stream};
use hotset_topology::os::SECTOR;

use super::{
    Catalog, Reads, Slots,
    catalog::{Band, Cursor},
};

/// The three parts of the streamer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    /// Fixed places for steps, in the order in which they are given up last.
    Homes,
    Ring,
    Slots,
}

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub area: Area,
    pub offset: usize,
    /// Bands that are being read, and one more while others are still queued.
    unfinished: usize,
}

struct Load {
    unit: usize,
    cursor: Cursor,
    is_guess: bool,
}

pub(super) struct State {
    pub stream: Stream,
    pub split: Split,
    pub slots: Slots,
    /// By unit.
    places: Vec<Option<Place>>,
    queue: VecDeque<Load>,
    /// The steps in the ring, oldest first, each with the readers that have yet to finish with it.
    ring: VecDeque<(usize, usize)>,
    /// The steps that pass through the ring, with the next to enter first.
    cycle: VecDeque<usize>,
    /// How many threads read each step of the ring.
    readers: usize,
    pub bands_in_flight: usize,
    /// How much of each area has been written to, and so takes memory.
    touched: [usize; 3],
    pub reads: Reads,
}

impl State {
    pub fn new(stream: Stream, catalog: &Catalog) -> Self {
        Self {
            split: Split::default(),
            slots: Slots::new(catalog.units()),
            places: vec![None; catalog.units()],
            queue: VecDeque::with_capacity(catalog.units()),
            ring: VecDeque::with_capacity(catalog.steps()),
            cycle: VecDeque::with_capacity(catalog.steps()),
            readers: 1,
            bands_in_flight: 0,
            touched: [0; 3],
            reads: Reads::default(),
            stream,
        }
    }

    /// Where `unit` is, once all of it has been read.
    pub fn present(&self, unit: usize) -> Option<Place> {
        self.places[unit].filter(|place| place.unfinished == 0)
    }

    /// No more than the memory that the weights take.
    pub fn touched_bytes(&self) -> u64 {
        self.touched.iter().sum::<usize>() as u64
    }

    /// Drops whatever has not been read in full. No band may be in flight.
    pub fn cancel_loads(&mut self) {
        for load in self.queue.drain(..) {
            self.places[load.unit] = None;
            self.slots.free(load.unit);
        }
    }

    /// Takes up `split`, and returns how much of each area it uses. No band may be in flight.
    pub fn arrange(&mut self, split: Split, catalog: &Catalog) -> [usize; 3] {
        self.cancel_loads();
        self.slots.resize(split.slots, |unit| self.places[unit] = None);
        self.ring.drain(..).for_each(|(step, _)| self.places[step] = None);
        self.cycle.clear();
        self.cycle.extend(&self.stream.order[split.kept..]);
        self.cycle.make_contiguous().sort_unstable();
        self.cycle.iter().for_each(|&step| self.places[step] = None);

        let mut end = 0;
        self.touched[Area::Homes as usize] = 0;
        for at in 0..split.kept {
            let step = self.stream.order[at];
            match self.places[step] {
                Some(_) => self.touched[Area::Homes as usize] += catalog.bytes(step),
                None => self.load(step, Area::Homes, end, false),
            }
            end += catalog.bytes(step);
        }
        self.queue.make_contiguous().sort_unstable_by_key(|load| load.unit);
        self.split = split;
        let ring = if self.cycle.is_empty() { 0 } else { self.stream.ring_bytes as usize };
        let used = [end, ring, split.slots * self.stream.slot_bytes as usize];
        (0..3).for_each(|area| self.touched[area] = self.touched[area].min(used[area]));
        used
    }

    /// Has `readers` threads read each step from now on. None may be within a pass.
    pub fn set_readers(&mut self, readers: usize) {
        self.readers = readers;
        self.ring.iter_mut().for_each(|entry| entry.1 = readers);
    }

    fn load(&mut self, unit: usize, area: Area, offset: usize, is_guess: bool) {
        self.places[unit] = Some(Place { area, offset, unfinished: 1 });
        self.queue.push_back(Load { unit, cursor: Cursor::default(), is_guess });
    }

    /// Queues the next steps as far as the ring has room, on into the next pass. Says whether it did.
    pub fn fill_ring(&mut self, catalog: &Catalog) -> bool {
        let before = self.ring.len();
        while self.ring.len() < self.cycle.len() {
            // Whole sectors, so that the next can be read straight into its place.
            let bytes = |step| catalog.bytes_in(step, Area::Ring).next_multiple_of(SECTOR);
            let span = |entry: Option<&(usize, usize)>| {
                let (step, _) = *entry?;
                self.places[step].map(|place| place.offset..place.offset + bytes(step))
            };
            let (step, capacity) = (self.cycle[0], self.stream.ring_bytes as usize);
            let ends = span(self.ring.front()).zip(span(self.ring.back()));
            let Some(offset) = ring_gap(ends, bytes(step), capacity) else {
                break;
            };
            self.load(step, Area::Ring, offset, false);
            self.ring.push_back((step, self.readers));
            self.cycle.rotate_left(1);
        }
        self.ring.len() > before
    }

    /// Notes that one reader has finished with `step`.
    pub fn leave(&mut self, step: usize) {
        self.ring.iter_mut().filter(|entry| entry.0 == step).for_each(|entry| entry.1 -= 1);
        while let Some((step, _)) = self.ring.pop_front_if(|entry| entry.1 == 0) {
            self.places[step] = None;
        }
    }

    /// Has `unit` read before anything that is not needed yet.
    pub fn hurry(&mut self, unit: usize) {
        let at = self.queue.iter().position(|load| load.unit == unit);
        if let Some(load) = at.and_then(|at| self.queue.remove(at)) {
            self.queue.push_front(Load { is_guess: false, ..load });
        }
    }

    /// Drops the guesses whose reading has not started.
    pub fn drop_guesses(&mut self) {
        self.queue.retain(|load| {
            let drop = load.is_guess && load.cursor == Cursor::default();
            if drop {
                self.places[load.unit] = None;
                self.slots.free(load.unit);
            }
            !drop
        });
    }

    /// Finds a slot for an expert and queues it, unless every slot is in use.
    pub fn admit(&mut self, unit: usize, is_guess: bool) -> bool {
        let is_loading = |unit: usize| self.places[unit].is_some_and(|place| place.unfinished > 0);
        let Some((slot, evicted)) = self.slots.claim(unit, is_loading) else { return false };
        evicted.inspect(|&unit| self.places[unit] = None);
        self.load(unit, Area::Slots, slot * self.stream.slot_bytes as usize, is_guess);
        true
    }

    /// The next band to read, with its unit and that unit's place.
    pub fn start_band<'a>(&mut self, catalog: &'a Catalog) -> Option<(usize, Place, Band<'a>)> {
        let load = self.queue.front_mut()?;
        let place = self.places[load.unit].as_mut().expect("a queued unit has a place");
        let (unit, (band, next)) = (load.unit, catalog.band(load.unit, place.area, load.cursor));
        self.reads.guessed += u64::from(load.is_guess && load.cursor == Cursor::default());
        match next {
            Some(next) => (load.cursor, place.unfinished) = (next, place.unfinished + 1),
            None => drop(self.queue.pop_front()),
        }
        self.bands_in_flight += 1;
        Some((unit, *place, band))
    }

    /// Returns whether that completes `unit`.
    pub fn finish_band(&mut self, unit: usize, catalog: &Catalog) -> bool {
        self.bands_in_flight -= 1;
        let place = self.places[unit].as_mut().expect("a unit that is being read keeps its place");
        place.unfinished -= 1;
        if place.unfinished == 0 {
            let (touched, bytes) =
                (&mut self.touched[place.area as usize], catalog.bytes_in(unit, place.area));
            // Homes are filled in any order, but only once. The others fill from their starts.
            *touched = match place.area {
                Area::Homes => *touched + bytes,
                _ => (place.offset + bytes).max(*touched),
            };
        }
        place.unfinished == 0
    }
}

/// Where `len` bytes fit in a ring whose oldest and newest entries are `ends`.
fn ring_gap(
    ends: Option<(Range<usize>, Range<usize>)>,
    len: usize,
    capacity: usize,
) -> Option<usize> {
    let Some((oldest, newest)) = ends else { return Some(0) };
    if newest.start < oldest.start {
        (newest.end + len <= oldest.start).then_some(newest.end)
    } else if newest.end + len <= capacity {
        Some(newest.end)
    } else {
        (len <= oldest.start).then_some(0)
    }
}
