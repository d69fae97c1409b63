"""Records what transformers makes of chat templates: python templates.py > templates.jsonl.

The first line is a chat. Each other has a template, and the text that it gives. Where the template
has generation tags, it also has the text within them. tests/suite/templates.rs reads it.
"""

import datetime
import json
from typing import Any
from unittest import mock

from transformers.utils import chat_template_utils

TIMES = [
    datetime.datetime(2027, 1, 3, 0, 5, 9, 42),
    datetime.datetime(2024, 12, 30, 15, 45, 0, 999999),
]
DATA = {
    "z": [1, -2.5, 1e-5, 1e16, 1e15, 0.1 + 0.2, 100.0, 2.2250738585072014e-308, 37.774929500000006],
    "a": {"y": None, "x": True, "": [], "e": {}},
    "é": "<b>&'船\"\\\n\t\x01\x7f\xa0\u200b\u2028🛶e\u0301",
    "it's": "it's",
}
CALL = {"type": "function", "function": {"name": "tides", "arguments": {"port": "Ys", "at": 6.0}}}
CHAT = {
    "tools": [{"type": "function", "function": {"name": "tides", "description": "<tides>"}}],
    "chat_template_kwargs": {"data": DATA, "s": " \x1f a b,c  d\n\n é,\r\nf\t"},
    "messages": [
        {"role": "user", "content": "High tide?", "name": "Ann"},
        {"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [CALL]},
        {"content": "12", "role": "tool"},
        {"role": "assistant", "content": "At noon, é."},
    ],
}

EXPRESSIONS = r"""
data | tojson, messages | tojson, tools | tojson(indent=2)
data | tojson(true), data | tojson(ensure_ascii=true, sort_keys=true)
data | tojson(indent=0), data.a | tojson(indent='\t'), data.a | tojson(false, 1, [';', '='])
data | tojson(separators=(',', ':')), {'b': 1, 'a': (1, 2), 3: none, none: 1.0} | tojson
data, data.z, data.z[2], data.z[3], none, true, (1,), (), (1, 'a'), missing, [missing]
data | string, data.z | join('|'), data.a ~ none ~ 1.5 ~ [1, 'a'], data.z[2] | string
data.z[1:3], data.z[:1] + [2], data.a.items() | list, data.a.keys() | list, data.a | items | list
data.z[:3].count(1), data.z.index(-2.5), data.a.copy(), data.get('q'), data.get('q', 2)
data | dictsort | first, dict(b=1, a=2), messages | map(attribute='role') | unique | list
messages | selectattr('role', 'eq', 'user') | list, messages | rejectattr('content') | list
'yes' if messages | selectattr('x') else 'no', [0, 1] | select | list, [0, 1] | reject | join
messages | join(', ', attribute='role'), ['a', 'b'] | map('upper') | join, 'abc' | join('-')
s is sequence, data is sequence, data.z is sequence, none is sequence, 1 is sequence
s is iterable, none is iterable, missing is iterable, 1 is iterable, data is mapping
true is number, true is integer, 1.0 is float, s is string, s is callable, range is callable
s.strip(), s.lstrip(), s.rstrip(), s.strip(' \t\x1fa'), s | trim, s | trim(chars=' '), none | trim
s.split(), s.split(','), s.split(',', 1), s.split(maxsplit=2), s.split(sep=' '), ''.split()
s.rsplit(), s.rsplit(',', 1), s.rsplit(None, 2), ''.split(','), 'a b '.split(None, 2)
s.splitlines(), s.splitlines(true), 'a\rb\x0cc\n'.splitlines(), s.partition(','), s.rpartition('?')
s.find('f'), s.rfind(','), s.find(',', 8), s.find('?'), s.index('é'), s.rindex(' ', 0, -6)
s.count(' '), s.count(' ', 3), s.startswith(('x', ' ')), s.startswith('a', 3), s.endswith('f',0,-1)
'abab'.removeprefix('ab'), 'abab'.removesuffix('b'), 'abab'.replace('a', 'c', 1), s.upper()
"they're o_k 1st-é".title(), "they're o_k" | title, 'aB c'.capitalize(), 'aBé'.swapcase()
'Straße'.casefold(), 'Ab Cd'.istitle(), '½'.isdigit(), '²'.isdigit(), '٣१'.isdecimal(), ''.isspace()
'a_1'.isidentifier(), '1a'.isidentifier(), s.isprintable(), 'a\tbc\t\td\n\te'.expandtabs(4)
'ab'.center(5, '*'), 'a'.center(4), 'é'.ljust(3, '.'), 'a'.rjust(3), '-7'.zfill(4), 'a' | center(6)
'{} {x} {:>4} {:.2f}'.format('a', 3, 2.5, x=none), '%s=%03d %.1f' | format('a', 7, 0.25)
s | indent, 'a\n\nb\n' | indent(2, true), 'a\n\nb' | indent('> ', blank=true), ''|indent(first=true)
missing | default, none | default(1), '' | default('x', true), '' | d('x', boolean=true)
'x' | int, ' 12 ' | int, '2.7' | int, 'ff' | int(base=16), none | int(3), 'x' | float, '1e3' | float
data['é'] | e, '<' | safe | e, '<' | safe | forceescape, s | wordcount, s | length, s | reverse
'one two three four five' | truncate(12), 'one two three four' | truncate(9, true, '~', 0)
2.5 | round, 2.675 | round(2), 7 / 2, 4 / 2, -7 // 2, -7 % 3, 2 ** 10, 1 / 3, 'ab' * 2, -3 | abs
[3, 1] | sort, [3, 1] | max, [1, 2] | sum, [1, 2, 3] | batch(2) | list, range(3) | list, s[::-1]
'a' in data, 'b,' in s, 1 == 1.0, 1 < 2 < 3, none or 'x', 'a' and 0, 'a' 'b', '\u00e9\x41\'\\'
bos_token, eos_token, pad_token is defined, tools | length, documents, add_generation_prompt
messages[1].content is defined, 'tool_calls' in messages[0], messages[-1]['content'][-2:]
'a' ~ 1e-5 ~ 1E+16 ~ data.z, data.z[3] ~ '', 2 * 1e16 ~ 1e-5 / 2, -1e-7 ~ missing ~ data, 0x1e+1
1 + 2 - 3 + 4 * 5 % 3 * 2, 2 ** 3 % 5, 1 - -1 + 1, 7 // 2 % 2, 7.5 % -2, true + 1, (1,) + (2,)
1 ~ 2 + 'a' ~ 3, not 1 + -1, 1 + 1 not in [1] + [3], 1 + 1 if 0 % 2 else 2 + 2, 1 + 1 >= 2 + 0
1 is not none ~ 'a', 1 is in [1] ~ '', {'a' ~ 1: {1: 1 + 1}}, s[1 + 1:2 + 3], '+}}\'%}' ~ "~\\" ~ 1
dict(a=1 + 1, **{'if': 2}).if + 1, range(*[1] + [3]) | list, s | length + 1, 1 and 'a' + 'b' or 1
data['z'][1:][::2], s[-3:-1 or none], [[1]][0][0], data.z.0, data['q'], none[0], data.z[99]
(1, 2)[1:]
'<' | safe + '<', '"' + '<' | safe + "'", '<' | e + '&' | e, '<' | safe ~ '<' + '>', ['<' | safe]
' <' | safe | trim + '<', '<' | safe | string + '<', 'a' | safe | upper + '<', 'a' | e * 2 + '<'
'a\nb' | safe | indent + '<', 'a' | safe | center(3) + '<'
'a b c' | e | truncate(3, end='>', leeway=0)
'a' | safe | replace('a', '<') + '<', ['a' | safe, '<'] | join + '<', 'a' | safe | title + '<'
'A' | e | lower + '<', 'a' | e | capitalize + '<', 'ab' | e | reverse + '<', 'a' | e | default + '<'
('a b' | e).split(), ('a' | e).replace('a', '<'), (',' | e).join(['<', 1]), ('a' | e).partition('a')
('ab' | safe)[1:] + '<', ('ab' | safe)[0] + '<', 'ab' | safe | first + '<', 'ab' | safe | last + '<'
'<%s %d %r' | safe % ('<', 1, '<') + '<', ('<{}{}' | safe).format('<', '<' | safe) + '<'
'%s %s' % (1e-5, [1e16, 'a']), '%s' % data, '%(a)s %(a)r %%' % {'a': 'é'}, '%a' % data['é']
'%s|%s' | format(1e16, data.z), '%(a)s' | format(a=1e-7), '%s' % missing, 'a' % [], 1e-7 | format
'%4s|%-4s|%.1s|%04s|%*d|%.*f' % ('é', 'é', 'éa', none, -3, 1, 1, 0.25), '%c%3c' % (233, 'é')
'%d %i %+.3d % d %#x %#06X %o %-05d|%ld' % (-2.7, true, 7, 7, 255, 255, -8, 7, 1e20)
'%e %.0E %#.0f %g %g %G %#g %.0g %08.2f %f' % (1, 25, 2.5, 1e-5, 1e5, 1e16, 1.5, 0, -1.005, 1e22)
'{} {} {!r} {a[1]} {b.x} {{}}'.format(1e-5, data.z, 'é', a=[1, 1e16], b=data.a)
'{1}{0}'.format(1, 2)
'{:é^4}|{:3}|{:3}|{:03}|{:{}.{}}|{!s:>5}|{:2}'.format('é', 'é', 1, 'a', 0.126, 6, 2, none, true)
'{:,} {:08,} {:_x} {:#b}'.format(1234567, 12, 2 ** 20, 5)
'{:=+5} {:c} {:<04} {:09,.1f}'.format(1, 97, 1, -1234.5)
'{:.3} {:.3} {:.2} {:.1}'.format(100.0, 10.0, 0.0, 1.0)
'{:9} {:,} {:#} {:.1%}'.format(1e-5, 1e15, 1e16, 0.1234)
"""

TEMPLATES = [
    "a\n  {% if true %}\n  b\n  {% endif %}  \n  {# c #}\n {{ 1 }}\n\n",
    "a \n {%- if true -%} \n b {{- 1 -}} \n {%+ endif +%}\n c\r\nd\re {#- f -#} g\n",
    "{% raw %}\n  {{ a }}\n {% endraw %}\nb {{ 'c\n  d' }}",
    "{% set n = namespace(a=0) %}{% for m in messages if m.content %}{% set n.a = n.a + 1 %}"
    "{{ loop.index }}/{{ loop.length }}{{ loop.cycle('a', 'b') }}{{ loop.last }}"
    "{% if n.a > 1 %}{% break %}{% endif %}{% else %}none{% endfor %}",
    "{% for m in messages | selectattr('content') %}{{ loop.last }}{{ loop.revindex }}{% endfor %}",
    "{% macro show(x, end='.') %}\n {{ x }}{{ end }}{{ eos_token }}\n{% endmacro %}{{ show(none) }}"
    "{% set text %} {{ 1e-7 }} {% endset %}{{ text | trim }}{% filter upper %}a{% endfilter %}",
    "{# {{ ' #}1 + {{- 1 + 1 -}} {% raw %}{{ a + b }}{%- endraw %}{%+ if 3 % 2-%} a ~ b {% endif %}"
    "{% set recursive = 1 %}{% for a in [1] + [recursive + 1] if a % 2 recursive %}"
    "{{a~a}}{% endfor %}",
    "{% autoescape true %}{% set a = '<' %}{{ a }}{{ a | safe ~ a }}"
    "{{ a ~ 1e-5 }}{% endautoescape %}",
    "{% macro m(a='<' + '<') %}{{ a }}{% endmacro %}{% set b %}<{% endset %}{{ m() + b + '<' }}",
    "{% set comma = joiner() %}{% set c = cycler('a', 'b') %}"
    "{% for key, it in data.a.items() %}{{ comma() }}{{ key }}{{ c.next() }}{% endfor %}",
    "{% for m in messages %}\n{{ m.role }}:\n  {%if m.role == 'assistant'%}\n  {%generation%}\n"
    "{% set m = m.content or m.tool_calls %}{{ loop.index }}{{ m }}\n  {%-   endgeneration -%} "
    "{{ m.role }}|\n{% endif %}\n{% endfor %}",
]
DATES = [
    " ".join(f"%{it}" for it in "aAbBcCdDefFgGhHIjklmMnpPrRStTuUVwWxXyYzZ%"),
    "%-d %-m %-H %-I %-j %_d %0e %^a %^B %#b %#p %^P %5d %10B %Ey %Od %:z|%%Y %q é%",
]


def record(template: str, time: datetime.datetime) -> dict[str, Any]:
    variables: Any = CHAT["chat_template_kwargs"]
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = time
        [text], spans = chat_template_utils.render_jinja_template(
            [CHAT["messages"]],
            CHAT["tools"],
            chat_template=template,
            return_assistant_tokens_mask="generation%" in template,
            bos_token="<s>",
            eos_token="</s>",
            **variables,
        )
    since = (time - datetime.datetime(1970, 1, 1)) // datetime.timedelta(microseconds=1)
    said = "".join(text[start:end] for start, end in spans[0]) if spans else None
    return {"template": template, "time": since, "text": text, "said": said}


def main() -> None:
    print(json.dumps(CHAT))
    for line in EXPRESSIONS.strip().splitlines():
        print(json.dumps(record("{% for it in [" + line + "] %}{{ it }}¦{% endfor %}", TIMES[0])))
    for template in TEMPLATES:
        print(json.dumps(record(template, TIMES[0])))
    for pattern in DATES:
        for time in TIMES:
            print(json.dumps(record(f"{{{{ strftime_now('{pattern}') }}}}", time)))


if __name__ == "__main__":
    main()
