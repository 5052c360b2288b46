//! A seeded source of choices and of JSON values.

pub struct Random(u64);

impl Random {
    pub const fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Returns a number below `limit`, by SplitMix64.
    pub const fn next_below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % limit as u64) as usize
    }

    pub const fn is_one_in(&mut self, count: usize) -> bool {
        self.next_below(count) == 0
    }

    pub fn choose<'a, T: ?Sized>(&mut self, choices: &[&'a T]) -> &'a T {
        choices[self.next_below(choices.len())]
    }

    /// Chooses one of the alternatives that ` | ` separates.
    pub fn choose_from<'a>(&mut self, alternatives: &'a str) -> &'a str {
        self.choose(&alternatives.split(" | ").collect::<Vec<_>>())
    }

    /// Returns up to `max_count` results of `generate`.
    pub fn repeat(
        &mut self,
        max_count: usize,
        mut generate: impl FnMut(&mut Self) -> String,
    ) -> Vec<String> {
        (0..self.next_below(max_count + 1)).map(|_| generate(self)).collect()
    }

    pub fn generate_value(&mut self, depth: usize) -> String {
        match self.next_below(if depth == 0 { 2 } else { 5 }) {
            0 => self.choose_from(r#"1 | 1 | 2 | 0 | "a" | "a" | "b" | true | false"#).to_owned(),
            1 => self
                .choose_from(r#"1 | "a" | null | -1 | 1.0 | 1.5 | 0.1 | "" | "1" | "é" | [] | {}"#)
                .to_owned(),
            2 | 3 => self.generate_array(depth),
            _ => self.generate_object(depth),
        }
    }

    pub fn generate_array(&mut self, depth: usize) -> String {
        format!("[{}]", self.repeat(3, |random| random.generate_value(depth - 1)).join(","))
    }

    pub fn generate_object(&mut self, depth: usize) -> String {
        let mut members = Vec::new();
        for key in ["a", "b", "c"] {
            if !self.is_one_in(4) {
                members.push(format!(r#""{key}":{}"#, self.generate_value(depth - 1)));
            }
        }
        format!("{{{}}}", members.join(","))
    }
}
