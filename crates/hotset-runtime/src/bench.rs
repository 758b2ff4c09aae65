//! Timing an engine: greedy decoding without speculation, and prompts.

use std::{
    hint::black_box,
    iter::{Copied, Cycle},
    slice::Iter,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use hotset_kernels::{CACHE_LINE, flush};
use hotset_topology::{
    os::{self, DramCounter, Region},
    probe::median,
};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::{Engine, Error, Hooks, Job, Phase, Result, Sequence, Settings, Speculation, Task};

/// What to time.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Tokens to decode for each sequence; zero skips decoding.
    pub tokens: usize,
    /// Tokens in the prompt, which is timed in a run of its own; zero skips it.
    pub prompt_tokens: usize,
    /// Positions that each sequence already holds when decoding starts.
    pub depth: usize,
    /// Sequences that are decoded together.
    pub batch: usize,
    /// Runs to take the median of.
    pub runs: usize,
    /// Also decode while another thread thrashes the L3 cache, of this many bytes.
    pub evict: Option<usize>,
    /// Also decode with the weights flushed from the caches before each token.
    pub cold: bool,
}

/// Rates are in tokens a second, summed over the batch.
#[derive(Clone, Debug, Default)]
pub struct Timings {
    /// Decoding.
    pub decode: Option<f64>,
    /// The prompt.
    pub prefill: Option<f64>,
    /// Decoding beside a thread that evicts the L3 cache.
    pub evicted: Option<f64>,
    /// Decoding beside the same thread when it touches no memory, to tell the two costs apart.
    pub crowded: Option<f64>,
    /// Decoding from flushed caches.
    pub cold: Option<f64>,
    /// The median and the 99th percentile of the time for one step of decoding.
    pub latency: Option<[Duration; 2]>,
    /// Weights and KV cache read for one token, on average.
    pub bytes_per_token: f64,
    /// Bytes a second at which the workers read their weights when they do nothing else.
    pub roofline: f64,
    /// The share of the bytes read that came from DRAM, where the hardware counts them.
    pub dram_share: Option<f64>,
    /// The share of decoding that a worker spends in each phase.
    pub decode_profile: Vec<(Phase, f64)>,
    /// The same for the prompt.
    pub prefill_profile: Vec<(Phase, f64)>,
    /// What decoding read from disk, if the weights are streamed.
    pub disk: Option<DiskTimings>,
}

/// Averages over the timed runs of decoding.
#[derive(Clone, Copy, Debug)]
pub struct DiskTimings {
    /// Bytes read for a token.
    pub bytes_per_token: f64,
    /// The share of the experts needed that were in memory or on their way.
    pub expert_hits: Option<f64>,
    /// Experts read on a guess, as a share of those needed.
    pub experts_guessed: Option<f64>,
}

struct Bench<'a> {
    /// What is left of the text to feed, if there is one.
    text: Option<Cycle<Copied<Iter<'a, u32>>>>,
    engine: &'a mut Engine,
    work: Workload,
    sequences: Vec<Sequence>,
    steps: Vec<f64>,
}

impl Engine {
    /// Times `work` on seeded random tokens, or on `text` if that has any. Each of its tokens then
    /// takes the place of the one that was chosen, and each run goes on where the last ended.
    pub fn bench(&mut self, work: Workload, text: &[u32]) -> Result<Timings> {
        text.chunks(1).try_for_each(|token| self.shape.check(0, token))?;
        if work.runs == 0 || !(1..=crate::MAX_ROWS).contains(&work.batch) {
            return Err(Error::Invalid(format!(
                "a benchmark needs a run, and a batch of 1 to {}",
                crate::MAX_ROWS
            )));
        }
        let plan = self.plan();
        self.shape.check_len(work.depth.saturating_add(work.tokens).max(work.prompt_tokens))?;
        let needed = (work.batch * self.kv_bytes(work.depth + work.tokens)) as u64;
        if work.batch > 1 && plan.tiers.kv_memory.is_some_and(|most| needed > most) {
            return Err(Error::Invalid("the KV caches of this batch do not fit the memory allowed; lower --batch, or raise --ram".into()));
        }
        let cpus: Vec<usize> = plan.workers.iter().filter_map(|worker| worker.cpu).collect();
        let kv_bytes =
            plan.total(|w| w.kv_bytes) as f64 * (work.depth as f64 + work.tokens as f64 / 2.0);
        let unread = plan.total(|w| w.weight_bytes - w.token_bytes) as f64;
        let planned = plan.tiers.disk.as_ref().map(|_| plan.total(|w| w.weight_bytes) as f64);
        let mut timings = Timings::default();
        self.reads_stored_head = false;

        let sequences = (0..work.batch).map(|_| self.sequence()).collect::<Result<_>>()?;
        let text = (!text.is_empty()).then(|| text.iter().copied().cycle());
        let mut bench = Bench { engine: self, text, work, sequences, steps: Vec::new() };
        if work.prompt_tokens > 0 {
            bench.prefill()?;
            timings.prefill = Some(bench.median_of(Bench::prefill)?);
            timings.prefill_profile = bench.profile(Bench::prefill)?;
        }
        if work.tokens > 0 {
            bench.decode(false)?;
            timings.bytes_per_token = (planned.unwrap_or(bench.engine.scanned_bytes()) - unread)
                / work.batch as f64
                + kv_bytes;
            bench.time_decoding(&mut timings, &cpus)?;
        }

        timings.roofline = self.roofline();
        Ok(timings)
    }

    /// The rate at which the workers read their weights when they do nothing else.
    fn roofline(&self) -> f64 {
        let (model, start, mut rates) = (&self.model, Instant::now(), Vec::new());
        let mut states = vec![0; model.shards.len()];
        while rates.len() < 5 || start.elapsed() < Duration::from_millis(30) {
            let (pass, scanned) = (Instant::now(), |worker| self.scanned(worker));
            self.pool.lock().run(&mut states, 1, |seat, digest| {
                *digest = scanned(seat.index())
                    .fold(0, |all, bytes| all ^ model.kernels.read_through(bytes));
            });
            rates.push(self.scanned_bytes() / pass.elapsed().as_secs_f64());
        }
        median(&mut rates)
    }

    fn scanned_bytes(&self) -> f64 {
        (0..self.model.shards.len())
            .flat_map(|worker| self.scanned(worker))
            .map(<[u8]>::len)
            .sum::<usize>() as f64
    }

    /// The weights that `worker` reads from its arenas for a greedy token.
    fn scanned(&self, worker: usize) -> impl Iterator<Item = &[u8]> {
        let screen = self.model.screen.as_ref();
        let head = screen.map(|screen| screen.bytes(worker)).or(self
            .model
            .head
            .get(worker)
            .map(|head| head.bytes()));
        [self.model.shards[worker].bytes()].into_iter().chain(head)
    }
}

/// The time that workers pinned to `cpus` take to meet once.
pub fn measure_barrier(cpus: &[usize]) -> Result<Duration> {
    let pool = crate::pool::Pool::shared(&cpus.iter().copied().map(Some).collect::<Vec<_>>())?;
    const MEETINGS: u32 = 2000;
    let time = |_| {
        let start = Instant::now();
        pool.lock().run(&mut vec![(); cpus.len()], 1, |seat, ()| {
            (0..MEETINGS).for_each(|_| seat.barrier(|| false))
        });
        start.elapsed().as_secs_f64()
    };
    Ok(Duration::from_secs_f64(median(&mut (0..15).map(time).collect::<Vec<_>>())) / MEETINGS)
}

impl Bench<'_> {
    fn time_decoding(&mut self, timings: &mut Timings, cpus: &[usize]) -> Result<()> {
        let warm = |bench: &mut Self| bench.decode(false);
        self.steps.clear();
        let counters = self.engine.on_each_worker(|_| Ok(DramCounter::start()))?;
        let reads = |engine: &Engine| engine.model.streamer.as_ref().map(|own| own.shared.reads());
        let before = reads(self.engine);
        timings.decode = Some(self.median_of(warm)?);
        timings.disk = before.zip(reads(self.engine)).map(|(before, after)| {
            let needed = Some((after.experts - before.experts) as f64).filter(|count| *count > 0.0);
            DiskTimings {
                bytes_per_token: (after.bytes - before.bytes) as f64
                    / (self.steps.len() * self.work.batch) as f64,
                expert_hits: needed.map(|all| (after.found - before.found) as f64 / all),
                experts_guessed: needed.map(|all| (after.guessed - before.guessed) as f64 / all),
            }
        });
        let fetched: Option<u64> = counters.into_iter().map(|counter| counter?.bytes()).sum();
        let read = timings.bytes_per_token * (self.steps.len() * self.work.batch) as f64;
        timings.dram_share = fetched.map(|fetched| (fetched as f64 / read).min(1.0));
        self.steps.sort_by(f64::total_cmp);
        timings.latency = Some(
            [50, 99].map(|rank| Duration::from_secs_f64(self.steps[self.steps.len() * rank / 100])),
        );
        timings.decode_profile = self.profile(warm)?;

        if let Some(l3_bytes) = self.work.evict {
            timings.crowded = Some(self.beside_reader(CACHE_LINE, cpus)?);
            timings.evicted = Some(self.beside_reader((8 * l3_bytes).max(64 << 20), cpus)?);
        }
        if self.work.cold {
            timings.cold = Some(self.median_of(|bench| bench.decode(true))?);
        }
        Ok(())
    }

    fn median_of(&mut self, run: impl Fn(&mut Self) -> Result<f64>) -> Result<f64> {
        Ok(median(&mut (0..self.work.runs).map(|_| run(self)).collect::<Result<Vec<_>>>()?))
    }

    fn profile(&mut self, run: impl Fn(&mut Self) -> Result<f64>) -> Result<Vec<(Phase, f64)>> {
        self.engine.profile(true);
        let rate = run(self);
        let times = self.engine.profile(false);
        let total: Duration = times.iter().sum();
        let shares = Phase::ALL
            .into_iter()
            .zip(times)
            .map(|(phase, time)| (phase, time.div_duration_f64(total)));
        rate.map(|_| shares.filter(|share| share.1 > 0.0).collect())
    }

    /// Jobs that continue `len` random tokens each, of which the last `fresh` are pending.
    fn start(
        &mut self,
        count: usize,
        (len, fresh): (usize, usize),
        tokens: usize,
    ) -> Result<Vec<Job>> {
        let vocab = self.engine.spec().vocab as u32;
        let start = |(seed, mut sequence): (u64, Sequence)| {
            let mut random = Pcg64Mcg::seed_from_u64(seed);
            let mut token = |at: usize| {
                let given = self.text.as_mut().filter(|_| at < len).and_then(Iterator::next);
                given.unwrap_or_else(|| random.random_range(0..vocab))
            };
            let all: Vec<u32> = (0..len + tokens).map(&mut token).collect();
            // The last token that is chosen is never fed, so it needs no position of its own.
            sequence.assign(&all[..len + tokens - 1])?;
            sequence.rewind(len);
            sequence.recompute_from(len - fresh);
            self.engine.compute(&mut sequence, len - fresh)?;
            let settings = Settings {
                max_tokens: Some(tokens),
                speculation: Speculation::Off,
                ..Settings::default()
            };
            Job::new(self.engine, sequence, Task::Generate(settings, Hooks::default()))
        };
        (0..).zip(self.sequences.drain(..count)).map(start).collect()
    }

    fn keep_sequences(&mut self, jobs: Vec<Job>) -> Result<()> {
        for job in jobs.into_iter().rev() {
            job.end.transpose()?;
            self.sequences.insert(0, job.sequence);
        }
        Ok(())
    }

    fn prefill(&mut self) -> Result<f64> {
        let len = self.work.prompt_tokens;
        let (mut jobs, start) = (self.start(1, (len, len), 1)?, Instant::now());
        while jobs[0].end.is_none() {
            self.engine.advance(&mut jobs);
        }
        let seconds = start.elapsed().as_secs_f64();
        self.keep_sequences(jobs).map(|()| len as f64 / seconds)
    }

    fn decode(&mut self, cold: bool) -> Result<f64> {
        let mut jobs = self.start(self.work.batch, (self.work.depth + 1, 1), self.work.tokens)?;
        let (mut seconds, mut tokens) = (0.0, 0);
        self.steps.reserve(self.work.tokens);
        while jobs[0].end.is_none() {
            if cold {
                self.flush_weights()?;
            }
            let start = Instant::now();
            self.engine.advance(&mut jobs);
            tokens += jobs.iter_mut().flat_map(|job| job.output.tokens.drain(..)).count();
            self.steps.push(start.elapsed().as_secs_f64());
            seconds += self.steps[self.steps.len() - 1];
            let running =
                jobs.iter_mut().filter(|job| job.end.is_none() && job.sequence.pending() == 1);
            for (job, token) in running.zip(self.text.iter_mut().flatten()) {
                job.sequence.rewind(job.sequence.computed());
                job.sequence.push(&[token])?;
            }
        }
        self.keep_sequences(jobs).map(|()| tokens as f64 / seconds)
    }

    fn flush_weights(&self) -> Result<()> {
        let engine = &*self.engine;
        let flushed = engine.on_each_worker(|worker| Ok(engine.scanned(worker).all(flush)))?;
        if flushed[0] {
            Ok(())
        } else {
            Err(Error::Invalid("caches cannot be flushed on this CPU".into()))
        }
    }

    /// Decodes while another thread reads random lines of `bytes`, on a spare CPU if there is one.
    fn beside_reader(&mut self, bytes: usize, cpus: &[usize]) -> Result<f64> {
        let (mut memory, done) = (Region::dense(bytes)?, AtomicBool::new(false));
        memory.fill(1);
        let spare =
            os::allowed_cpus().unwrap_or_default().into_iter().filter(|cpu| !cpus.contains(cpu));
        // The nearest in number is the likeliest to share the workers' L3.
        let spare = spare.min_by_key(|cpu| cpus.iter().map(|own| own.abs_diff(*cpu)).min());
        thread::scope(|scope| {
            scope.spawn(|| {
                spare.map(os::pin_to);
                let (mut random, lines) = (Pcg64Mcg::seed_from_u64(0), (bytes / CACHE_LINE) as u64);
                while !done.load(Ordering::Relaxed) {
                    let line = |_| {
                        memory[((u64::from(random.random::<u32>()) * lines) >> 32) as usize
                            * CACHE_LINE]
                    };
                    black_box((0..4096).map(line).fold(0, u8::wrapping_add));
                }
            });
            let rate = self.median_of(|bench| bench.decode(false));
            done.store(true, Ordering::Relaxed);
            rate
        })
    }
}
