//! Gives the tokenizer's grammars to the runtime, which knows no text.

use hotset_runtime::{Constraint, Error as RunError, Result as RunResult};
use hotset_tokenizer::{Grammars, Matcher};

use crate::{Grammar, Model, Result};

struct Following(Matcher);

fn invalid(error: hotset_tokenizer::Error) -> RunError {
    RunError::Invalid(error.to_string())
}

impl Constraint for Following {
    fn allow(&mut self, allowed: &mut Vec<u32>) -> RunResult<bool> {
        self.0.allow(allowed).map_err(invalid)
    }

    fn accept(&mut self, token: u32) -> RunResult<()> {
        self.0.accept(token).map_err(invalid)
    }

    fn take_forced(&mut self, most: usize) -> RunResult<Vec<u32>> {
        self.0.take_forced(most).map_err(invalid)
    }

    fn is_complete(&self) -> bool {
        self.0.is_complete()
    }
}

pub(crate) fn constraint(model: &Model, grammar: &Grammar) -> Result<Box<dyn Constraint>> {
    let tokenizer = model.tokenizer()?;
    let grammars = model.loaded.grammars.get_or_init(|| Grammars::new(tokenizer));
    Ok(Box::new(Following(grammars.as_ref().map_err(Clone::clone)?.start(grammar)?)))
}
