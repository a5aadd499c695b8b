use std::fmt::Display;

use quote::ToTokens;

/// Collects mistakes, so that they are reported together.
#[derive(Default)]
pub struct Errors(Option<syn::Error>);

impl Errors {
    pub fn add(&mut self, error: syn::Error) {
        match &mut self.0 {
            Some(first) => first.combine(error),
            None => self.0 = Some(error),
        }
    }

    pub fn at(&mut self, tokens: impl ToTokens, message: impl Display) {
        self.add(syn::Error::new_spanned(tokens, message));
    }

    pub fn keep<T>(&mut self, result: syn::Result<T>) -> Option<T> {
        result.map_err(|error| self.add(error)).ok()
    }

    pub fn finish(self) -> syn::Result<()> {
        self.0.map_or(Ok(()), Err)
    }
}

/// The valid word that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, valid: &[&'a str]) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |candidate: &str| {
        strsim::normalized_damerau_levenshtein(
            &word,
            candidate.split('(').next().unwrap_or(candidate),
        )
    };
    let best = valid.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.filter(|best| likeness(best) >= 0.5)
}

/// The end of a message about an unknown word: the nearest spelling, and all valid ones.
pub fn alternatives(word: &str, valid: &[&str]) -> String {
    let list: Vec<_> = valid.iter().map(|word| format!("`{word}`")).collect();
    let guess = nearest(word, valid).map(|best| format!("did you mean `{best}`? "));
    format!("{}expected one of {}", guess.unwrap_or_default(), list.join(", "))
}
