//! Weights that RAM cannot hold, read from their files and packed as they are needed.
//!
//! Some steps keep a fixed place, since recency is of no use on a cyclic scan. The rest pass through
//! a ring, read ahead in step order. Experts are cached in slots. Loader threads read past the page
//! cache, and pack what stays for a while; the workers pack what only passes through. Both make
//! exactly the tiles that a resident model has, so the logits are the same.
#![allow(unsafe_code)]

mod catalog;
mod slots;
mod state;

use std::{
    io,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
};

use catalog::Source;
pub(crate) use catalog::{Catalog, Stored};
use hotset_format::Reader;
use hotset_kernels::Kernels;
use hotset_plan::{Disk, Split};
use hotset_topology::os::{self, Region};
pub(crate) use slots::Slots;
use state::{Area, Place, State};

use crate::{Result, cell::SharedRegion, packer::Packer, pool::lock};

/// What a model has read from disk since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reads {
    /// Bytes of its files.
    pub bytes: u64,
    /// Experts that a pass needed.
    pub experts: u64,
    /// Those that were in memory, or on their way after a guess.
    pub found: u64,
    /// Experts whose reading started on a guess, right or wrong.
    pub guessed: u64,
    /// The step that the latest pass has come to.
    pub step: usize,
}

pub(crate) struct Streamer {
    pub shared: Arc<Shared>,
    loaders: Vec<JoinHandle<()>>,
}

pub(crate) struct Shared {
    pub catalog: Catalog,
    /// For [`Reads::step`].
    pub step: AtomicUsize,
    areas: [SharedRegion; 3],
    desk: Mutex<Desk>,
    /// Loaders wait for this.
    queued: Condvar,
    /// Everyone else waits for this.
    arrived: Condvar,
}

struct Desk {
    state: State,
    /// The last wave that has been asked for.
    wave: usize,
    /// Loaders start no band meanwhile.
    paused: bool,
    closed: bool,
    /// A thread has panicked, so those that wait for it must not.
    broken: bool,
    /// After a failure nothing is read, and the pass runs to its end on whatever is in memory.
    failure: Option<hotset_format::Error>,
}

impl Streamer {
    /// Starts the loaders on `cpus`, or anywhere. Nothing is kept before [`Self::fit`].
    pub fn new(
        catalog: Catalog,
        disk: &Disk,
        most_room: u64,
        (cpus, kernels): (Option<Vec<usize>>, Kernels),
    ) -> io::Result<Self> {
        let (stream, most) = (&disk.stream, disk.stream.split(most_room));
        let area = |bytes: u64| Region::dense(bytes as usize).map(SharedRegion::new);
        let areas = [
            area(stream.kept_bytes(most.kept))?,
            area(stream.ring_bytes)?,
            area(most.slots as u64 * stream.slot_bytes)?,
        ];
        let (state, longest_read) = (State::new(stream.clone(), &catalog), catalog.longest_read());
        let desk =
            Desk { state, wave: 0, paused: false, closed: false, broken: false, failure: None };
        let (step, queued, arrived) = Default::default();
        let shared =
            Arc::new(Shared { catalog, step, areas, desk: Mutex::new(desk), queued, arrived });
        shared.rearrange(lock(&shared.desk), stream.split(0));

        let mut streamer = Self { shared, loaders: Vec::new() };
        for _ in (0..disk.loaders).filter(|_| stream.least_bytes() > 0) {
            let (shared, cpus) = (streamer.shared.clone(), cpus.clone());
            let packer = Packer::new(kernels, Reader::uncached(longest_read)?, 0);
            streamer.loaders.push(thread::Builder::new().name("hotset-disk".into()).spawn(
                move || {
                    cpus.map(|cpus| os::confine_to(&cpus));
                    shared.load_until_closed(packer);
                },
            )?);
        }
        Ok(streamer)
    }

    /// Takes as much of `room(held)` bytes as it can use, where `held` is what it has now.
    pub fn fit(&mut self, room: impl FnOnce(u64) -> u64) {
        /// Growing by less is not worth stopping the loaders, and may soon be undone.
        const LEAST_GAIN: u64 = 3 << 20;
        let desk = lock(&self.shared.desk);
        let (state, room) = (&desk.state, room(desk.state.touched_bytes()));
        let held = state.stream.bytes(state.split);
        let split = state.stream.split(room - room.min(LEAST_GAIN / 2).min(room / 128));
        if split != state.split && (held > room || room - held >= LEAST_GAIN.min(room / 64)) {
            self.shared.rearrange(desk, split);
        }
    }

    /// Starts a pass of `tokens`, in which each of `readers` threads goes through every step.
    pub fn begin(&mut self, tokens: usize, readers: usize) {
        if lock(&self.shared.desk).broken {
            self.forget();
        }
        let mut desk = lock(&self.shared.desk);

        desk.state.slots.age(tokens);
        desk.state.set_readers(readers);
        desk.state.fill_ring(&self.shared.catalog);
        self.shared.queued.notify_all();
    }

    /// Ends it, and says whether every weight was read.
    pub fn end(&mut self) -> Result<()> {
        if !self.shared.has_failed() {
            return Ok(());
        }
        self.forget().map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Drops every weight, since any may be wrong.
    fn forget(&mut self) -> Option<hotset_format::Error> {
        let mut desk = self.shared.pause(lock(&self.shared.desk));
        let (split, failure) = (desk.state.split, desk.failure.take());
        desk.broken = false;
        desk.state.arrange(Split::default(), &self.shared.catalog);
        self.shared.rearrange(desk, split);
        failure
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        lock(&self.shared.desk).closed = true;
        self.shared.queued.notify_all();
        self.loaders.drain(..).for_each(|loader| drop(loader.join()));
    }
}

impl Shared {
    pub fn reads(&self) -> Reads {
        Reads { step: self.step.load(Ordering::Relaxed), ..lock(&self.desk).state.reads }
    }

    fn pause<'a>(&self, mut desk: MutexGuard<'a, Desk>) -> MutexGuard<'a, Desk> {
        desk.paused = true;
        let is_busy = |desk: &mut Desk| desk.state.bands_in_flight > 0;
        self.arrived.wait_while(desk, is_busy).unwrap_or_else(PoisonError::into_inner)
    }

    /// Only for a caller that has the streamer to itself, so that no pass is running.
    fn rearrange(&self, desk: MutexGuard<'_, Desk>, split: Split) {
        let mut desk = self.pause(desk);
        for (area, used) in self.areas.iter().zip(desk.state.arrange(split, &self.catalog)) {
            // SAFETY: no band is in flight, and no pass is running.
            unsafe { area.discard_from(used) };
        }
        desk.paused = false;
        self.queued.notify_all();
    }

    fn load_until_closed(&self, mut packer: Packer) {
        let mut desk = lock(&self.desk);
        while !desk.closed {
            let next = if desk.paused { None } else { desk.state.start_band(&self.catalog) };
            let Some((unit, place, band)) = next else {
                desk = self.queued.wait(desk).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            if desk.failure.is_none() {
                drop(desk);
                let range = place.offset + band.bytes.start..place.offset + band.bytes.end;
                // SAFETY: a unit's place is its own, its bands do not overlap, and no one is given
                // its bytes until all of them have finished.
                let out = unsafe { self.areas[place.area as usize].write(range) };
                let (outcome, bytes) = match band.source {
                    Source::Rows(rows, dtype) => {
                        (packer.pack_band(&rows, dtype, out, |_| ()), rows.stored_bytes())
                    }
                    Source::Sectors(sectors, at) => (sectors.read(at, out), out.len()),
                };
                desk = lock(&self.desk);
                desk.state.reads.bytes += bytes as u64;
                desk.failure = desk.failure.take().or(outcome.err());
            }
            if desk.state.finish_band(unit, &self.catalog) || desk.paused {
                self.arrived.notify_all();
            }
        }
    }

    fn wait<'a>(&self, desk: MutexGuard<'a, Desk>) -> MutexGuard<'a, Desk> {
        assert!(!desk.broken, "another worker panicked");
        self.arrived.wait(desk).unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails the threads that would wait for this one, which will not finish its pass.
    pub fn abandon(&self) {
        lock(&self.desk).broken = true;
        self.arrived.notify_all();
    }

    /// # Safety
    /// The slice must not be used once the unit can lose this place.
    unsafe fn bytes(&self, unit: usize, place: Place) -> &[u8] {
        let range = place.offset..place.offset + self.catalog.bytes_in(unit, place.area);
        // SAFETY: the unit is complete, so no loader writes here until it has lost this place.
        unsafe { self.areas[place.area as usize].read(range) }
    }

    /// Waits for the matrices of `step`. Gives their bytes, whether to [`Self::leave`] it afterwards,
    /// and where they lie if they are not packed.
    ///
    /// # Safety
    /// The slice must not be used after that, nor after the pass.
    pub unsafe fn step(&self, step: usize) -> (&[u8], bool, &[Stored]) {
        let mut desk = lock(&self.desk);

        loop {
            if let Some(place) = desk.state.present(step) {
                // SAFETY: a ring keeps a step until every reader has left, and homes change only
                // between passes.
                let bytes = unsafe { self.bytes(step, place) };
                return (bytes, place.area == Area::Ring, self.catalog.stored(step, place.area));
            }
            desk.state.hurry(step);
            desk = self.wait(desk);
        }
    }

    pub fn leave(&self, step: usize) {
        let mut desk = lock(&self.desk);
        desk.state.leave(step);
        if desk.state.fill_ring(&self.catalog) {
            self.queued.notify_all();
        }
    }

    /// How many waves have been asked for.
    pub fn waves(&self) -> usize {
        lock(&self.desk).wave
    }

    /// Whether a read has failed in this pass.
    pub fn has_failed(&self) -> bool {
        lock(&self.desk).failure.is_some()
    }

    /// The most experts in a wave, and in a guess. It is the same throughout a pass.
    pub fn wave_len(&self) -> usize {
        lock(&self.desk).state.slots.wave_len()
    }

    /// Asks for the units of the `wave`th wave, each with its uses, and then for `guesses`.
    /// Every reader asks for the same waves, and none is more than one ahead of another.
    pub fn ask(
        &self,
        wave: usize,
        units: impl DoubleEndedIterator<Item = (usize, usize)> + Clone,
        guesses: impl Iterator<Item = usize>,
    ) {
        let mut desk = lock(&self.desk);
        if desk.wave >= wave {
            return;
        }
        desk.wave = wave;
        let state = &mut desk.state;
        state.slots.next_wave();
        for (unit, uses) in units.clone() {
            state.reads.experts += 1;
            state.reads.found += u64::from(state.slots.touch(unit, uses));
            state.hurry(unit);
        }
        state.drop_guesses();
        for (unit, _) in units.rev() {
            while desk.state.slots.slot_of(unit).is_none() && !desk.state.admit(unit, false) {
                self.queued.notify_all();
                desk = self.wait(desk);
            }
            desk.state.hurry(unit);
        }
        let state = &mut desk.state;
        for unit in guesses.take(state.slots.wave_len()) {
            if !state.slots.touch(unit, 0) {
                state.admit(unit, true);
            }
        }
        self.queued.notify_all();
    }

    /// Waits for any of `units`, which are of the last wave that this thread asked for, and returns
    /// its tag and its matrices.
    ///
    /// # Safety
    /// The slice must not be used after this thread asks for another wave, nor after the pass.
    pub unsafe fn any<T>(&self, units: impl Iterator<Item = (T, usize)> + Clone) -> (T, &[u8]) {
        let mut desk = lock(&self.desk);
        loop {
            let present = |(tag, unit)| Some((tag, unit, desk.state.present(unit)?));
            if let Some((tag, unit, place)) = units.clone().find_map(present) {
                // SAFETY: a slot is kept through its wave and the next, and no thread asks for the
                // one after those before this thread has asked for the next.
                return (tag, unsafe { self.bytes(unit, place) });
            }
            desk = self.wait(desk);
        }
    }
}
