//! For each line on stdin, times the engine's own decoding and then a whole streamed call, and
//! prints both rates. `cargo xtask serving speed` compares the other interfaces with the first.

use std::{env, io, time::Instant};

use anyhow::{Context, Result};
use hotset::{Model, Workload};

const TOKENS: usize = 256;

fn main() -> Result<()> {
    let model = Model::open(env::args().nth(1).context("give a model")?)?;
    model.tokenizer()?.prepare()?;
    for prompt in io::stdin().lines() {
        let work = Workload {
            tokens: TOKENS,
            prompt_tokens: 0,
            depth: 0,
            batch: 1,
            runs: 1,
            evict: None,
            cold: false,
        };
        let engine = model.bench(work, &[])?.decode.context("it decoded nothing")?;
        let (start, generate) = (Instant::now(), model.generate(prompt?).max_tokens(TOKENS));
        generate
            .temperature(0.0)
            .ignore_eos(true)
            .speculate(false)
            .start()?
            .try_for_each(|piece| piece.map(drop))?;
        println!("{engine} {}", TOKENS as f64 / start.elapsed().as_secs_f64());
    }
    Ok(())
}
