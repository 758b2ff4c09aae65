// Finding a position in one layer's cache. The table has three words for each row: its position,
// where its sequence's pages are listed, and the row of its first position if that is in this pass.

@group(1) @binding(0) var<storage, read_write> cache: array<u32>;
var<immediate> p: Mixer;

fn position_of(row: u32) -> u32 {
    return work[p.table + 3u * row];
}

// The start of the page that holds `position` of the sequence of `row`.
fn page_of(row: u32, position: u32) -> u32 {
    return work[work[p.table + 3u * row + 1u] + position / PAGE] * p.page_words;
}
