"""JSON that has one reading, with that reading, and JSON that has none."""

import json

from tests.parsers.repair.repairing import VIK

MENDED = {
    "{'port': 'Vik', \"days\": 2}": VIK[1],
    '{port: "Vik", days: 2,}': VIK[1],
    '{"port" \\n: "Vik"\\n,\\n"days": 2\\n}': VIK[1],
    '{{"port": "Vik", "days": 2}}': VIK[1],
    '```json\n{"port": "Vik", "days": 2}\n```': VIK[1],
    "```python\n{'port': 'Vik', 'days': 2}\n```": VIK[1],
    "\"{'port': 'Vik', 'days': 2,}\"": VIK[1],
    '\'{"port": "Vik", "days": 2}\'': VIK[1],
    "None": {},
    '{"at": [1, [2, 3,], (4, 5), (), True, None, .5, -1_000,]}': {
        "at": [1, [2, 3], [4, 5], [], True, None, 0.5, -1000]
    },
    '{"at": [{"a": [], "b": {}, c: 1}]}': {"at": [{"a": [], "b": {}, "c": 1}]},
    '{"at": ["a\nb" ,\n]}': {"at": ["a\nb"]},
    '{"at": [-.5, 5.]}': {"at": [-0.5, 5.0]},
    """{'note': 'say "hi", it\\'s } </tool_call>'}""": {"note": 'say "hi", it\'s } </tool_call>'},
    '{"note": "it\\\'s"}': {"note": "it's"},
    '{"note": """two\n"lines" here"""}': {"note": 'two\n"lines" here'},
    "{'note': '''it's''', 'port': ''}": {"note": "it's", "port": ""},
    r'{"note": "C:\users\apiary"}': {"note": r"C:\users\apiary"},
    '{"note": "é\n\\"\\d+\\"", "port": "a\\tb"}': {"note": 'é\n"\\d+"', "port": "a\tb"},
    r'{"no\te": 1, "a\d": 2}': {"no\te": 1, r"a\d": 2},
}
REFUSED = [
    '{"port": Vik}',
    '{"port": "Vik" "days": 2}',
    "{'at': ['a' 'b']}",
    "{'note': 'it's here'}",
    '{"note": "say "hi" now"}',
    '{"days": 1 + 1}',
    '{"days": 1,000}',
    '{"days": 007}',
    '{"days": NaN}',
    '{"days": }',
    '{"at": [1,, 2]}',
    '{"at": [1, 2}',
    '{"at": {1, 2}}',
    '{"at": [...]}',
    '{"port"}',
    "{,}",
    r'{"note": "D:\Apiary\new"}',
    r'{"note": "D:\Apiary", "port": "D:\new"}',
    json.dumps(r'{"note": "D:\Apiary", "port": "D:\new"}'),
    r'{"note": "\d+", "port": "\bVik\b"}',
    r'{"note": "\x1b[0m"}',
    '{{"port": "Vik"}, {"days": 2}}',
    '{"port": "Vik"}, "days": 2}',
    "'[1]'",
    "\"{'port': 'Vik'} and more\"",
]
