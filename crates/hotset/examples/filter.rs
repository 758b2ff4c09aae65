//! Passes on the lines of stdin whose perplexity is under a limit, in constant memory.
//!
//! `cargo run --release --features hub --example filter -- pythia-14m 300 < lines.txt`

use std::{env, io};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, limit] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("give a model and a limit".into());
    };
    let (model, limit) = (hotset::Options::new().full_head(true).open(model)?, limit.parse()?);
    let mut unreadable = None;
    let lines =
        io::stdin().lines().map_while(|line| line.map_err(|error| unreadable = Some(error)).ok());
    for score in model.score_all(lines) {
        match score {
            Ok(score) if score.perplexity().is_some_and(|perplexity| perplexity < limit) => {
                println!("{}", model.decode(&score.tokens)?);
            }
            Ok(_) => {}
            Err(error) => eprintln!("left a line out: {error}"),
        }
    }
    unreadable.map_or(Ok(()), |error| Err(error.into()))
}
