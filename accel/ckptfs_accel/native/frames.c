/* Walks the blocks of zstd frames, in a file or in a skeleton. frames.h says what for. */
#include "frames.h"

enum { LITERAL_LENGTHS, OFFSETS, MATCH_LENGTHS, PREFIXES, TABLES };
enum { IN_FRAME = 1, HAS_CHECKSUM = 2 };
enum { RAW_FORM, REPEATED_FORM, CODED_FORM, INHERITED_FORM }; /* of a block, of its literals, and of a table */

static const struct {
    size_t symbols, default_symbols;
    u32 max_log, default_log;
    short defaults[53];
} KINDS[] = {
    [LITERAL_LENGTHS] = {36, 36, 9, 6, {4, 3, [2 ... 12] = 2, 1, 1, 1, [16 ... 24] = 2, 3, 2, [27 ... 31] = 1, [32 ... 35] = -1}},
    [OFFSETS] = {32, 29, 8, 5, {[0 ... 5] = 1, 2, 2, 2, [9 ... 23] = 1, [24 ... 28] = -1}},
    [MATCH_LENGTHS] = {53, 53, 9, 6, {1, 4, 3, [3 ... 8] = 2, [9 ... 45] = 1, [46 ... 52] = -1}},
};

/* The extra bits of each code for a length. The codes' ranges follow each other without a gap. */
static const u8 LITERAL_EXTRA[36] = {[16] = 1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
static const u8 MATCH_EXTRA[53] = {[32] = 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};

/* Tables are kept as they were described, which is short. An FSE table's description starts with its form. */
typedef struct {
    u8 flags;
    u32 recent[3]; /* offsets */
    struct {
        u8 size, bytes[MAX_DESCRIPTION];
    } tables[TABLES];
} State;

/* One block, with the frame's header before it or its checksum after it. The skeleton is `head` and `tail`. */
typedef struct {
    Input head, body, tail, sequences;
    size_t body_size, literals;
    int form; /* of the literals; a block that is not compressed is all literals */
    bool four;
} Block;

INLINE size_t size_of(Input in) { return (size_t)(in.end - in.at); }

static bool take_number(Input *in, size_t size, u64 *number) {
    const u8 *bytes = take(in, size);
    *number = 0;
    if (bytes) memcpy(number, bytes, size);
    return bytes;
}

static bool put(Output *out, const u8 *bytes, size_t size) {
    if ((size_t)(out->end - out->at) < size) return false;
    if (size) memcpy(out->at, bytes, size);
    out->at += size;
    return true;
}

static bool load_state(State *state, Input in) {
    *state = (State){0};
    if (!size_of(in)) return true;
    const u8 *head = take(&in, 1 + sizeof state->recent), *bytes;
    if (!head) return false;
    state->flags = head[0];
    memcpy(state->recent, head + 1, sizeof state->recent);
    for (size_t t = 0; t < TABLES; t++) {
        u64 size;
        if (!take_number(&in, 1, &size) || !(bytes = take(&in, size))) return false;
        memcpy(state->tables[t].bytes, bytes, state->tables[t].size = (u8)size);
    }
    return !size_of(in);
}

static size_t store_state(const State *state, u8 *bytes) {
    Output out = {bytes, bytes + STATE_BOUND};
    if (!(state->flags & IN_FRAME)) return 0;
    put(&out, &state->flags, 1);
    put(&out, (const u8 *)state->recent, sizeof state->recent);
    for (size_t t = 0; t < TABLES; t++) {
        put(&out, &state->tables[t].size, 1);
        put(&out, state->tables[t].bytes, state->tables[t].size);
    }
    return (size_t)(out.at - bytes);
}

static Input description(const State *state, int table) {
    return (Input){state->tables[table].bytes, state->tables[table].bytes + state->tables[table].size};
}

static bool open_frame(State *state, Input *in) {
    u64 magic, flags;
    if (!take_number(in, 4, &magic) || magic != 0xfd2fb528 || !take_number(in, 1, &flags)) return false;
    if (flags & 0x0b) return false; /* it needs a dictionary, or has the reserved bit */
    size_t single = flags >> 5 & 1, declared = flags >> 6 ? 1u << (flags >> 6) : single;
    *state = (State){.flags = IN_FRAME | (flags & 4 ? HAS_CHECKSUM : 0), .recent = {1, 4, 8}};
    return take(in, !single + declared);
}

/* Reads up to the literals themselves. */
static bool open_literals(State *state, Input *in, Block *block) {
    u64 first, rest, size;
    if (!take_number(in, 1, &first)) return false;
    u32 format = first >> 2 & 3;
    block->form = first & 3;
    if (block->form < CODED_FORM) {
        if (!take_number(in, format & 1 ? (format + 1) / 2 : 0, &rest)) return false;
        block->literals = (rest << 8 | first) >> (format & 1 ? 4 : 3);
        block->body_size = block->form == RAW_FORM ? block->literals : 1;
        return true;
    }
    u32 width = format < 2 ? 10 : 6 + 4 * format;
    if (!take_number(in, width / 4, &rest)) return false;
    rest = (rest << 8 | first) >> 4;
    block->literals = rest & ((1u << width) - 1);
    block->body_size = rest >> width;
    block->four = format;
    if (block->form == INHERITED_FORM) return true;
    const u8 *tree = in->at;
    if (!take_number(in, 1, &size) || !take(in, size = size < 128 ? size : (size - 126) / 2) || ++size > block->body_size) return false;
    memcpy(state->tables[PREFIXES].bytes, tree, state->tables[PREFIXES].size = (u8)size);
    block->body_size -= size;
    return true;
}

/* Takes the next block. A skeleton is `bare`: it has no bodies. */
static bool next_block(State *state, Input *in, bool bare, Block *block) {
    u64 header;
    *block = (Block){.head.at = in->at};
    if (!(state->flags & IN_FRAME || open_frame(state, in)) || !take_number(in, 3, &header)) return false;
    size_t size = header >> 3, sequences = 0;
    int form = header >> 1 & 3;
    if (size > MAX_BLOCK || form == INHERITED_FORM) return false;
    if (form == CODED_FORM) {
        const u8 *start = in->at;
        if (!open_literals(state, in, block) || block->literals > MAX_BLOCK) return false;
        if ((size_t)(in->at - start) + block->body_size >= size) return false;
        sequences = size - (size_t)(in->at - start) - block->body_size;
    } else {
        block->form = form;
        block->literals = size;
        block->body_size = form == RAW_FORM ? size : 1;
    }
    if (block->form == REPEATED_FORM) { /* its one byte stays in the skeleton */
        if (!take(in, 1)) return false;
        block->body_size = 0;
    }
    block->head.end = block->body.at = in->at;
    if (!take(in, bare ? 0 : block->body_size)) return false;
    block->body.end = block->tail.at = block->sequences.at = in->at;
    if (!take(in, sequences)) return false;
    block->sequences.end = in->at;
    if (header & 1) {
        if (!take(in, state->flags & HAS_CHECKSUM ? 4 : 0)) return false;
        state->flags = 0;
    }
    block->tail.end = in->at;
    return true;
}

static bool read_table(Fse *fse, int kind, u64 form, Input *in) {
    u64 symbol;
    if (form == CODED_FORM) return fse_read(fse, in, KINDS[kind].symbols, KINDS[kind].max_log);
    if (form == RAW_FORM) {
        fse_build(fse, KINDS[kind].defaults, KINDS[kind].default_symbols, KINDS[kind].default_log);
        return true;
    }
    if (form != REPEATED_FORM || !take_number(in, 1, &symbol) || symbol >= KINDS[kind].symbols) return false;
    fse->log = fse->cells[0].bits = fse->cells[0].next = 0;
    fse->cells[0].symbol = (u8)symbol;
    return true;
}

static bool next_table(State *state, Fse *fse, int kind, u64 form, Input *in) {
    const u8 *start = in->at;
    if (form == INHERITED_FORM) {
        Input old = description(state, kind);
        return take_number(&old, 1, &form) && read_table(fse, kind, form, &old);
    }
    if (!read_table(fse, kind, form, in) || in->at - start >= MAX_DESCRIPTION) return false;
    state->tables[kind].size = (u8)(1 + (in->at - start));
    state->tables[kind].bytes[0] = (u8)form;
    memcpy(state->tables[kind].bytes + 1, start, (size_t)(in->at - start));
    return true;
}

static u32 next_offset(u32 recent[3], u32 value, size_t literals) {
    u32 rank = value > 3 ? 3 : value - (literals > 0);
    u32 offset = value > 3 ? value - 3 : rank == 3 ? recent[0] - 1 : recent[rank];
    if (rank > 1) recent[2] = recent[1];
    if (rank > 0) recent[1] = recent[0];
    return recent[0] = offset;
}

/* What to do with a block's content. With neither `to` nor `from`, it is only measured. */
typedef struct {
    u8 *literals;
    u8 *to;         /* gets the content, from the literals */
    const u8 *from; /* is the content, and gives the literals */
    size_t before;  /* bytes of the run that precede `to` */
    size_t room, size, taken;
} Content;

INLINE bool place(Content *c, const Block *block, size_t literals, size_t match, size_t offset) {
    if (literals > block->literals - c->taken || literals + match > c->room - c->size) return false;
    if (c->from) memcpy(c->literals + c->taken, c->from + c->size, literals);
    if (c->to) {
        u8 *at = (u8 *)memcpy(c->to + c->size, c->literals + c->taken, literals) + literals;
        size_t behind = c->before + c->size + literals;
        size_t done = !offset ? match : offset > behind ? MIN(offset - behind, match) : 0;
        memset(at, 0, done);
        /* What has been copied repeats the source, so each copy can be twice as long as the last. */
        for (size_t span = offset; done < match; done += span, span *= 2) memcpy(at + done, at + done - span, MIN(span, match - done));
    }
    c->taken += literals;
    c->size += literals + match;
    return true;
}

static bool follow_sequences(State *state, const Block *block, Input in, u64 count, Content *c) {
    Fse tables[3];
    Backward bits;
    u64 forms;
    u32 at[3], literal_base[36] = {0}, match_base[53] = {3};
    if (!take_number(&in, 1, &forms)) return false;
    for (int kind = 0; kind < 3; kind++)
        if (!next_table(state, &tables[kind], kind, forms >> (6 - 2 * kind) & 3, &in)) return false;
    if (!backward_open(&bits, in.at, size_of(in))) return false;
    for (size_t i = 1; i < 36; i++) literal_base[i] = literal_base[i - 1] + (1u << LITERAL_EXTRA[i - 1]);
    for (size_t i = 1; i < 53; i++) match_base[i] = match_base[i - 1] + (1u << MATCH_EXTRA[i - 1]);
    for (int kind = 0; kind < 3; kind++) at[kind] = backward_read(&bits, tables[kind].log);
#define CELL(kind) tables[kind].cells[at[kind]]
#define ADVANCE(kind) at[kind] = CELL(kind).next + backward_read(&bits, CELL(kind).bits)
    while (count--) {
        u32 value = (1u << CELL(OFFSETS).symbol) + backward_read(&bits, CELL(OFFSETS).symbol);
        size_t match = match_base[CELL(MATCH_LENGTHS).symbol] + backward_read(&bits, MATCH_EXTRA[CELL(MATCH_LENGTHS).symbol]);
        size_t literals = literal_base[CELL(LITERAL_LENGTHS).symbol] + backward_read(&bits, LITERAL_EXTRA[CELL(LITERAL_LENGTHS).symbol]);
        if (!place(c, block, literals, match, next_offset(state->recent, value, literals))) return false;
        if (!count) break;
        ADVANCE(LITERAL_LENGTHS);
        ADVANCE(MATCH_LENGTHS);
        ADVANCE(OFFSETS);
    }
    return !bits.left;
}

static bool follow(State *state, const Block *block, Content *c) {
    Input in = block->sequences;
    u64 count = 0, more;
    c->room = MIN(c->room, MAX_BLOCK);
    if (take_number(&in, 1, &count) && count >= 128) {
        if (!take_number(&in, count == 255 ? 2 : 1, &more)) return false;
        count = count == 255 ? 0x7f00 + more : (count - 128) << 8 | more;
    }
    return (!count || follow_sequences(state, block, in, count, c)) && place(c, block, block->literals - c->taken, 0, 0);
}

static bool inherited_prefixes(const State *state, Prefixes *code) {
    Input in = description(state, PREFIXES);
    return prefixes_read(code, &in);
}

void run_scan(Input inherited, Input blocks, size_t wanted, size_t most, Scanned *result) {
    State state;
    Block block;
    const u8 *start = blocks.at;
    *result = (Scanned){0};
    if (!load_state(&state, inherited)) return;
    while (result->content < wanted) {
        Content c = {.room = most - result->content};
        if (!next_block(&state, &blocks, false, &block) || !follow(&state, &block, &c)) return;
        result->used = (size_t)(blocks.at - start);
        result->content += c.size;
        result->state_size = store_state(&state, result->state);
    }
}

bool run_expand(Input inherited, Input blocks, u8 *scratch, Output *content, Output *skeleton) {
    State state;
    Block block;
    Prefixes code;
    const u8 *start = content->at;
    if (!load_state(&state, inherited)) return false;
    while (size_of(blocks)) {
        if (!next_block(&state, &blocks, false, &block)) return false;
        if (block.form == RAW_FORM) memcpy(scratch, block.body.at, block.literals);
        else if (block.form == REPEATED_FORM) memset(scratch, block.head.end[-1], block.literals);
        else if (!inherited_prefixes(&state, &code) || !literals_decode(&code, block.four, block.body, block.literals, scratch)) return false;
        Content c = {scratch, .to = content->at, .before = (size_t)(content->at - start), .room = (size_t)(content->end - content->at)};
        if (!follow(&state, &block, &c)) return false;
        content->at += c.size;
        if (!put(skeleton, block.head.at, size_of(block.head)) || !put(skeleton, block.tail.at, size_of(block.tail))) return false;
    }
    return true;
}

bool run_rebuild(Input inherited, Input skeleton, Input content, u8 *scratch, Output *blocks) {
    State state;
    Block block;
    Prefixes code;
    if (!load_state(&state, inherited)) return false;
    while (size_of(skeleton)) {
        Content c = {scratch, .from = content.at, .room = size_of(content)};
        if (!next_block(&state, &skeleton, true, &block) || !follow(&state, &block, &c)) return false;
        content.at += c.size;
        if (!put(blocks, block.head.at, size_of(block.head))) return false;
        if (block.form < CODED_FORM) {
            if (!put(blocks, scratch, block.body_size)) return false;
        } else {
            if (block.body_size > (size_t)(blocks->end - blocks->at) || !inherited_prefixes(&state, &code)) return false;
            if (!literals_encode(&code, block.four, scratch, block.literals, blocks->at, block.body_size)) return false;
            blocks->at += block.body_size;
        }
        if (!put(blocks, block.tail.at, size_of(block.tail))) return false;
    }
    return !size_of(content);
}
